"""Names classes in stored data, finds them again, and tells whether a value is of a type.

Stored data must not choose what code runs, so nothing here imports a module or asks a module's
`__getattr__`, which might.
"""

import re
import sys
import types
import typing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeAlias
from zlib import crc32

from sluicegate.values import places, pydantic_types, records
from sluicegate.values.payloads import Unencodable

Name: TypeAlias = str | list[Any]
"""`module:qualname`, or the names of a generic model and of its arguments."""

_ADDRESS = re.compile(r" at 0x\w+")


def name_of(cls: type) -> Name:
    generic = getattr(cls, "__pydantic_generic_metadata__", {})
    if generic.get("origin") and all(isinstance(each, type) for each in generic["args"]):
        return [name_of(each) for each in (generic["origin"], *generic["args"])]
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def in_annotation(annotation: Any) -> list[type]:
    """The classes that an annotation names, at any depth."""
    found: list[Any] = []
    with suppress(Exception):  # An annotation is any expression.
        places.rewriter(annotation, lambda at, _: found.append(at.annotation), is_pydantics=False)
    origins = (typing.get_origin(each) or each for each in found)
    return [*dict.fromkeys(each for each in origins if isinstance(each, type))]


def finder(declared: Iterable[type]) -> Callable[[Name], type]:
    """Looks among these classes, then in the modules that are imported. Raises `Unencodable`."""
    by_name = {str(name_of(each)): each for each in declared}

    def find(name: Name) -> type:
        if cls := by_name.get(str(name)):
            return cls
        if isinstance(name, list):
            origin: Any
            origin, *arguments = map(find, name)
            if not records.is_model(origin):
                raise Unencodable(f"{origin.__name__} is no longer a generic model")
            return typing.cast(type, origin[tuple(arguments)])
        module, _, qualname = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in qualname.split("."):  # Even `vars` would make a lazy module load.
            is_scope = issubclass(type(found), type | types.ModuleType)
            found = object.__getattribute__(found, "__dict__").get(part) if is_scope else None
        if issubclass(type(found), type):
            return typing.cast(type, found)
        # A declared class may have moved to another module, and a subclass may be in none.
        matches = {each for each in by_name.values() if each.__qualname__ == qualname} or {
            each for base in by_name.values() for each in _subclasses(base) if name_of(each) == name
        }
        if len(matches) != 1:
            raise Unencodable(
                f"the class {module}.{qualname} is not in the annotation, or at the top level of a"
                " module that is imported"
            )
        return matches.pop()

    return find


def _subclasses(cls: Any) -> Iterator[type]:
    if records.field_names(cls) is not None:
        for each in cls.__subclasses__():
            yield each
            yield from _subclasses(each)


def fingerprint(annotation: Any) -> int:
    """A number that changes with the annotation, and is the same in every process."""
    return crc32(_ADDRESS.sub("", ascii(annotation)).encode())


def hints(cls: Any) -> dict[str, Any]:
    if records.is_model(cls):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    try:
        return typing.get_type_hints(cls)
    except Exception:  # A name may exist only for a type checker.
        return {}


def is_of(value: Any, annotation: Any) -> bool:
    """`isinstance` for any annotation. A record's fields, and constraints, are not looked at."""
    annotation = places.without_alias(annotation)
    cls, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if cls is Annotated or hasattr(cls, "__supertype__"):
        return is_of(value, arguments[0] if arguments else cls.__supertype__)
    if cls in (typing.Union, types.UnionType):
        return any(is_of(value, each) for each in arguments)
    if cls is Literal:
        return any(type(value) is type(each) and value == each for each in arguments)
    if cls is None:
        return value is None
    if hasattr(cls, "__required_keys__"):
        fields = hints(cls)
        is_whole = isinstance(value, dict) and cls.__required_keys__ <= value.keys()
        return is_whole and all(is_of(each, fields.get(key, Any)) for key, each in value.items())
    try:
        accepted: Any = int | float if cls is float else cls
        if not isinstance(value, accepted):
            return pydantic_types.is_marker(cls)
    except TypeError:  # `Any`, a type variable or a protocol rules nothing out.
        return True
    if isinstance(value, dict) and len(arguments) == 2:
        return all(all(map(is_of, item, arguments)) for item in value.items())
    if cls is tuple and arguments and arguments[-1] is not ...:
        return len(value) == len(arguments) and all(map(is_of, value, arguments))
    if arguments and type(value) in (list, tuple, set, frozenset, deque):
        return all(is_of(each, arguments[0]) for each in value)
    return True
