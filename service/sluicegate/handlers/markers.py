"""Recognises what frameworks put on a parameter in place of a value, without importing them."""

import typing
from typing import Any

from sluicegate.values import hints

# Each is a package, and a class of it. These ask for a value that only their framework can supply.
_INJECTED = {
    ("fastapi", "Depends"),
    ("fastapi", "Header"),
    ("fastapi", "Cookie"),
    ("fastapi", "File"),
    ("fast_depends", "Depends"),
    ("fast_depends", "Dependant"),
    ("taskiq_dependencies", "Dependency"),
    ("dependency_injector", "_Marker"),
    ("litestar", "DependencyKwarg"),
}
# These describe a value. Pydantic's is the base of FastAPI's `Query` and `Body`, and of Ninja's.
_DESCRIPTIONS = {
    ("pydantic", "FieldInfo"),
    ("dataclasses", "Field"),
    ("msgspec", "Field"),
    ("attr", "_CountingAttr"),
    ("litestar", "KwargDefinition"),
    ("typer", "ParameterInfo"),
}


def is_marker(default: object) -> bool:
    return _is_one_of(_INJECTED, default) or _is_one_of(_DESCRIPTIONS, default)


def check_default(where: str, default: object) -> None:
    if is_marker(default):
        raise refusal(where, default)


def in_annotation(annotation: Any) -> object | None:
    """A marker that asks for injection. One that describes the value is fine in `Annotated`."""
    bare, metadata = hints.unwrap(annotation)
    found: list[object] = [each for each in metadata if _is_one_of(_INJECTED, each)]
    if typing.get_origin(bare) in hints.UNIONS:
        found += filter(None, map(in_annotation, typing.get_args(bare)))
    return found[0] if found else None


def refusal(where: str, marker: object) -> TypeError:
    advice = "Take shared objects from ctx.state, and pass anything else as an ordinary input"
    if not _is_one_of(_INJECTED, marker):
        advice += ", with its constraints as in `size: Annotated[int, Field(gt=0)] = 1`"
    name = type(marker).__name__.removesuffix("Info")
    return TypeError(f"{where} uses {name}(), which nothing fills in for a task. {advice}")


def _is_one_of(classes: set[tuple[str, str]], value: object) -> bool:
    bases = type(value).__mro__
    return any((each.__module__.partition(".")[0], each.__name__) in classes for each in bases)
