def pytest_addoption(parser):
    parser.addoption("--claims", action="store_true", help="print each claim and its value")
