from tests.kchannel.support import LOOPS


def pytest_asyncio_loop_factories(config, item):
    """Every async test in this folder runs on every kind of loop."""
    return LOOPS
