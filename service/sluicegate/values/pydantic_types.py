"""Hands Pydantic's types to Pydantic. It is imported only once one of them has been seen."""

import copy
import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec

from sluicegate.values import records


def owns(thing: Any) -> bool:
    """Whether a class, or an item of `Annotated`, is one that only Pydantic understands."""
    return (
        hasattr(thing, "__get_pydantic_core_schema__")
        or hasattr(thing, "__pydantic_validator__")
        or type(thing).__module__.partition(".")[0] in ("pydantic", "annotated_types")
        or type(thing).__module__ == "fastapi.params"  # `Query` and `Body` are Pydantic fields.
    ) and not is_version_1(thing)


def is_marker(thing: Any) -> bool:
    """Whether it is a class like `EmailStr`, whose values are of another class."""
    is_class = isinstance(thing, type) and thing.__bases__ == (object,)
    return is_class and thing.__module__.startswith("pydantic.") and owns(thing)


def is_version_1(thing: Any) -> bool:
    return isinstance(thing, type) and hasattr(thing, "__fields_set__") > records.is_model(thing)


def _mentions_pydantic(annotation: Any) -> bool:
    return owns(annotation) or any(map(_mentions_pydantic, typing.get_args(annotation)))


def adapter_for(annotation: Any) -> Any:
    """A `TypeAdapter` for an annotation with a model or a Pydantic constraint in it, else None."""
    return any_adapter(annotation) if _mentions_pydantic(annotation) else None


def any_adapter(annotation: Any) -> Any:
    import pydantic

    try:
        return pydantic.TypeAdapter(annotation)
    except pydantic.PydanticUserError:
        return None  # It also has a Struct, say. msgspec reads it, and calls `load` for the models.


_adapter_for_class = functools.lru_cache(maxsize=1024)(adapter_for)


def validator_for(annotation: Any, constraints: Sequence[Any]) -> Callable[[Any], Any]:
    """Applies Pydantic's constraints to a value that msgspec has read."""
    import pydantic

    adapter: pydantic.TypeAdapter[Any]
    try:
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        adapter = pydantic.TypeAdapter(Annotated[annotation, *constraints], config=config)
    except pydantic.PydanticUserError:  # It cannot describe the type, which is already checked.
        adapter = pydantic.TypeAdapter(Annotated[Any, *constraints])
    return adapter.validate_python


def check_readable(adapter: Any) -> None:
    """Raises `TypeError` for a required field of an arbitrary class, which no JSON is."""
    schemas = [adapter.core_schema]
    while schemas:
        schema = schemas.pop()
        kind = schema.get("type") if isinstance(schema, dict) else None
        if kind == "is-instance":
            raise TypeError(f"{schema['cls'].__name__} has no JSON form")
        if kind in ("model", "model-field", "list"):
            schemas.append(schema.get("schema") or schema.get("items_schema"))
        elif kind == "model-fields":
            schemas += schema["fields"].values()


def describe(error: Exception) -> tuple[str, str] | None:
    """The path and the cause of a Pydantic validation error."""
    if not type(error).__module__.startswith("pydantic_core") or not hasattr(error, "errors"):
        return None
    first = error.errors()[0]
    path = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in first["loc"])
    return path, first["msg"]


def load(cls: Any, data: Any, has_zones: bool = False) -> Any:
    if isinstance(data, cls):
        return data
    try:
        if has_zones:
            return load_with_zones(_adapter_for_class(cls), data)
        return _adapter_for_class(cls).validate_json(msgspec.json.encode(data))
    except ValueError as error:
        raise ValueError(": ".join(describe(error) or [str(error)]).lstrip(".: ")) from None


def load_with_zones(adapter: Any, data: Any) -> Any:
    """Reads JSON data that has `datetime` objects in it, as Pydantic's JSON has no zones.

    Strict mode would want every other value as an object too. It has checked the JSON already.
    """
    return adapter.validate_python(data, strict=False)


def dump(value: Any) -> Any:
    return _adapter_for_value(value).dump_python(value, mode="json", by_alias=True)


def dump_faithfully(value: Any) -> Any:
    """For an input: secrets, aliases and validators can each make a model read back as another."""
    adapter = _adapter_for_value(value)
    for with_literals in (False, True):
        marked = _with_needed_fields_set(value, with_literals)
        for by_alias in (True, False):
            dumped = adapter.dump_python(
                marked, mode="json", by_alias=by_alias, round_trip=True, exclude_unset=True
            )
            with suppress(ValueError):
                if records.equal(adapter.validate_json(msgspec.json.encode(dumped)), value):
                    return dumped
    raise ValueError(
        f"this {type(value).__name__} would not reach the handler as it is, because of a secret,"
        " an excluded field, an alias, a subclass or a validator; submit the plain data instead"
    )


def parts_written_as_they_are(model: Any) -> list[Any]:
    """A field with a serialiser of its own may hold anything, even a cycle."""
    decorators = model.__pydantic_decorators__
    own = {name for each in decorators.field_serializers.values() for name in each.info.fields}
    if decorators.model_serializers or "*" in own:
        return []
    return [each for name, each in (records.fields(model) or {}).items() if name not in own]


def _adapter_for_value(value: Any) -> Any:
    if (adapter := _adapter_for_class(type(value))) is None:  # type: ignore[arg-type]
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return adapter


def _with_needed_fields_set(value: Any, with_literals: bool) -> Any:
    if not any(_needed_fields(model, with_literals) for model in _models_in(value)):
        return value
    value = copy.deepcopy(value)
    for model in _models_in(value):
        model.model_fields_set.update(_needed_fields(model, with_literals))
    return value


def _models_in(value: Any) -> Iterator[Any]:
    is_model = records.is_model(type(value))
    if is_model:
        yield value
    for part in parts_written_as_they_are(value) if is_model else records.parts(value):
        yield from _models_in(part)


def _needed_fields(model: Any, with_literals: bool) -> list[str]:
    """The unset fields that the handler would not get back from their defaults.

    A union chooses a model by its tag. A `Literal` of one value is always taken for a tag, as it
    can overwrite nothing. One of several values is sent only if the model fails to arrive without.
    """
    return [
        name
        for name, field in type(model).model_fields.items()
        if name not in model.model_fields_set
        and (
            not _is_default(getattr(model, name, None), field)
            or (
                typing.get_origin(field.annotation) is Literal
                and (with_literals or len(typing.get_args(field.annotation)) == 1)
            )
        )
    ]


def _is_default(value: Any, field: Any) -> bool:
    if field.default_factory is None:
        return bool(value == field.default)
    # A factory such as `date.today` agrees with itself now, and may not when the task runs.
    return not value and isinstance(value, list | dict | set | frozenset | tuple | str)
