"""Hands Pydantic's types to Pydantic. It is imported only once one of them has been seen."""

import functools
import typing
from contextlib import suppress
from typing import Any

import msgspec


def _is_pydantics(thing: Any) -> bool:
    return (
        hasattr(thing, "__get_pydantic_core_schema__")
        or hasattr(thing, "__pydantic_validator__")
        or type(thing).__module__.partition(".")[0] in ("pydantic", "annotated_types")
    )


def _mentions_pydantic(annotation: Any) -> bool:
    return _is_pydantics(annotation) or any(map(_mentions_pydantic, typing.get_args(annotation)))


def adapter_for(annotation: Any) -> Any:
    """A `TypeAdapter` for an annotation with a model or a Pydantic constraint in it, else None."""
    if not _mentions_pydantic(annotation):
        return None
    import pydantic

    try:
        return pydantic.TypeAdapter(annotation)
    except pydantic.PydanticSchemaGenerationError:
        return None  # it also has a Struct, so msgspec reads it, and calls `load` for the models


_adapter_for_class = functools.lru_cache(maxsize=1024)(adapter_for)


def describe(error: Exception) -> tuple[str, str] | None:
    """The path and the cause of a Pydantic validation error."""
    if not type(error).__module__.startswith("pydantic_core"):
        return None
    first = error.errors()[0]  # type: ignore[attr-defined]
    path = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in first["loc"])
    return path, first["msg"]


def load(annotation: Any, value: Any) -> Any:
    if (adapter := _adapter_for_class(annotation)) is None:
        raise TypeError(f"{annotation.__name__} cannot be read from JSON")
    try:
        return adapter.validate_json(msgspec.json.encode(value))
    except ValueError as error:
        raise ValueError(": ".join(describe(error) or [str(error)]).lstrip(".: ")) from None


def dump(value: Any) -> Any:
    return _adapter_for_value(value).dump_python(value, mode="json", by_alias=True)


def dump_faithfully(value: Any) -> Any:
    """For an input: secrets, aliases and validators can each make a model read back as another."""
    adapter = _adapter_for_value(value)
    for by_alias in (True, False):
        dumped = adapter.dump_python(value, mode="json", by_alias=by_alias, round_trip=True)
        with suppress(ValueError):
            if adapter.validate_json(msgspec.json.encode(dumped)) == value:
                return dumped
    raise ValueError(
        f"this {type(value).__name__} would not reach the handler as it is, because of a secret,"
        " an excluded field, an alias or a validator; submit the plain data instead"
    )


def _adapter_for_value(value: Any) -> Any:
    if (adapter := _adapter_for_class(type(value))) is None:  # type: ignore[arg-type]
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return adapter
