"""Schema versions: one SQL file for each, applied in order. A released file never changes."""

from importlib.resources import files

from sluicegate.errors import StoreError


def pending(dialect: str, version: int, store: str) -> list[tuple[int, str]]:
    """The scripts that bring a store from `version` up to date, each with its number."""
    scripts = sorted((files(__name__) / dialect).iterdir(), key=lambda script: script.name)
    if version > len(scripts):
        raise StoreError(
            f"{store} has schema version {version}, and this Sluicegate knows up to"
            f" {len(scripts)}: upgrade Sluicegate"
        )
    numbered = list(enumerate(scripts, start=1))
    return [(number, script.read_text("utf-8")) for number, script in numbered[version:]]
