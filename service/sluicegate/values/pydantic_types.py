"""Hands Pydantic's types to Pydantic, which is imported only once one of them has been seen."""

import copy
import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import msgspec

from sluicegate.values import equality, fields


def owns(thing: Any) -> bool:
    """Whether a class, or an item of `Annotated`, is one that only Pydantic understands."""
    return (
        hasattr(thing, "__get_pydantic_core_schema__")
        or hasattr(thing, "__pydantic_validator__")
        or type(thing).__module__.partition(".")[0] in ("pydantic", "annotated_types")
        or type(thing).__module__ == "fastapi.params"  # `Query` and `Body` are Pydantic fields.
    ) and not is_version_1(thing)


owns_class: Callable[[Any], bool] = functools.lru_cache(maxsize=1024)(owns)


def is_secret(cls: type) -> bool:
    return hasattr(cls, "get_secret_value") and owns(cls)


def is_marker(thing: Any) -> bool:
    """Whether `thing` is a class like `EmailStr`, whose values are of another class."""
    is_class = isinstance(thing, type) and thing.__bases__ == (object,)
    return is_class and thing.__module__.startswith("pydantic.") and owns(thing)


def is_version_1(thing: Any) -> bool:
    is_either = isinstance(thing, type) and hasattr(thing, "__fields_set__")
    return is_either and not fields.is_model(thing)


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
        return None  # The type holds a Struct, say. msgspec reads it, and `load` its models.


_adapter_for_class = functools.lru_cache(maxsize=1024)(adapter_for)


def validator_for(annotation: Any, constraints: Sequence[Any]) -> Callable[[Any], Any]:
    """Applies Pydantic's constraints to a value that msgspec has read."""
    import pydantic

    adapter: pydantic.TypeAdapter[Any]
    try:
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        adapter = pydantic.TypeAdapter(Annotated[annotation, *constraints], config=config)
    except pydantic.PydanticUserError:  # Pydantic cannot describe the type, which is checked.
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


def load(cls: Any, data: Any, has_times: bool = False) -> Any:
    if isinstance(data, cls):
        return data
    try:
        if has_times:
            return load_with_times(_adapter_for_class(cls), data)
        return _adapter_for_class(cls).validate_json(msgspec.json.encode(data))
    except ValueError as error:
        raise ValueError(": ".join(describe(error) or [str(error)]).lstrip(".: ")) from None


def load_with_times(adapter: Any, data: Any) -> Any:
    """Reads JSON data that has `datetime` objects in it, as Pydantic's JSON has no zones.

    Strict mode would want every other value as an object too. The JSON was checked at the submit.
    """
    return adapter.validate_python(data, strict=False)


def dump(value: Any) -> Any:
    return _adapter_for_value(value).serializer.to_python(value, mode="json", by_alias=True)


def dump_input(value: Any) -> Any:
    """JSON data that reads back as the value, which a secret, alias or validator can prevent."""
    adapter = _adapter_for_value(value)
    for with_literals in (False, True):
        prepared = _with_needed_fields_set(value, with_literals)
        for by_alias in (True, False):
            dumped = adapter.serializer.to_python(
                prepared, mode="json", by_alias=by_alias, round_trip=True, exclude_unset=True
            )
            try:
                if equality.equal(adapter.validate_json(msgspec.json.encode(dumped)), value):
                    return dumped
            except ValueError:
                pass
    raise ValueError(
        f"this {type(value).__name__} would not reach the handler as it is, because of a secret,"
        " an excluded field, an alias, a subclass or a validator; submit the plain data instead"
    )


def _adapter_for_value(value: Any) -> Any:
    if (adapter := _adapter_for_class(type(value))) is None:  # type: ignore[arg-type]
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return adapter


def _with_needed_fields_set(value: Any, with_literals: bool) -> Any:
    if not any(_needed_fields(value, with_literals)):
        return value
    value = copy.deepcopy(value)
    for model, name in [*_needed_fields(value, with_literals)]:
        model.model_fields_set.add(name)
    return value


def _needed_fields(value: Any, with_literals: bool) -> Iterator[tuple[Any, str]]:
    """The unset fields, at any depth, that the handler would not get back from their defaults.

    A union chooses a model by its tag. A `Literal` of one value is always taken for a tag, as it
    can overwrite nothing. One of several values is sent only if the model fails to arrive without.
    """
    if (structure := fields.of(type(value))) and structure.is_model:
        given = value.__pydantic_fields_set__
        for field in structure.fields:
            if field.name not in given:
                is_tag = field.choices and (with_literals or len(field.choices) == 1)
                if is_tag or not _is_default(getattr(value, field.name, None), field):
                    yield value, field.name
    for part in structure.parts(value) if structure else fields.parts(value):
        if part is not None and not isinstance(part, (str, int, float)):
            yield from _needed_fields(part, with_literals)


def _is_default(value: Any, field: fields.Field) -> bool:
    if field.factory is None:
        return bool(value == field.default)
    # A factory such as `date.today` agrees with itself now, and may not when the task runs.
    return not value and isinstance(value, list | dict | set | frozenset | tuple | str)
