"""Which store a service's settings mean, and whether this process may use it."""

from sluicegate.handlers.catalog import Catalog
from sluicegate.models.settings import Settings
from sluicegate.store.address import anchored, sqlite_path
from sluicegate.store.sqlite.default import claim_default

_NOT_THE_APPS = ("sluicegate", "functools")  # Any app may have our handlers, or a `partial`.


def find_store(settings: Settings, catalog: Catalog, *, may_create: bool) -> str:
    """The address to open. Raises `StoreError` if the default is missing, or is another app's."""
    address = anchored(settings.store, settings.folder)
    if settings.has_default_store:
        functions = (each.signature.function for each in catalog.handlers.values())
        modules = {getattr(each, "__module__", None) for each in functions}
        own = {each for each in modules if each and each.split(".")[0] not in _NOT_THE_APPS}
        claim_default(sqlite_path(address), own, may_create=may_create)
    return address
