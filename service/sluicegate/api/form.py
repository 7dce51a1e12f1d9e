"""What a kind's or a signal's form starts from: an example, and each field's limits and default.

Both come from one walk over the JSON Schema that the OpenAPI document gives for the input.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw
from msgspec import inspect as types

from sluicegate.api.schemas import Json, describe_inputs, describe_signal
from sluicegate.errors import SluicegateError
from sluicegate.handlers.handler import Handler
from sluicegate.handlers.signature import Signature
from sluicegate.models.overview import Form, FormField, SignalForm, SignalForms

MAX_FIELDS = 300  # The walk goes no deeper once it has seen this many.
LONGEST_EXAMPLE = 1000  # A text or an array is padded to about this many characters at most.

_LIMITS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "over {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "under {}",
    "multipleOf": "a multiple of {}",
    "minLength": "length at least {}",
    "maxLength": "length at most {}",
    "minItems": "length at least {}",
    "maxItems": "length at most {}",
    "minProperties": "length at least {}",
    "maxProperties": "length at most {}",
    "pattern": "matches {}",
}
_TEXTS = {
    "date-time": "2030-01-31T09:00:00Z",
    "local date-time": "2030-01-31T09:00:00",
    "date": "2030-01-31",
    "time": "09:00:00",
    "zoned time": "09:00:00Z",
    "duration": "PT60S",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "uuid4": "00000000-0000-4000-8000-000000000000",
    "decimal": "1.00",
    "fraction": "1/2",
    "base64": "dGV4dA==",
    "email": "name@example.org",
    "uri": "https://example.org/",
    "zoneinfo": "UTC",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "ipv4network": "192.0.2.0/24",
    "ipv6network": "2001:db8::/32",
}


def make_form(handler: Handler) -> Form:
    schemas: dict[str, Json] = {}
    schema = describe_inputs(handler.signature, "input", schemas)
    signature, inputs = handler.signature, handler.signature.inputs
    annotations = {each.name if len(inputs) > 1 else "": each.codec.annotation for each in inputs}
    walk = _Walk(schemas, annotations)
    if len(inputs) == 1 and inputs[0].default_text:
        schema = schema | {"default": Raw(inputs[0].default_text)}
    is_required = any(each.is_required for each in inputs)
    example = msgspec.json.encode(walk.visit(schema, "", is_required) if inputs else None)
    return Form(
        handler.kind,
        inspect.getdoc(signature.function) or "",
        handler.queue,
        bool(inputs),
        Raw(example),
        msgspec.json.format(example.decode()),
        _fits(signature, example),
        [each for each in walk.fields if each.path or len(inputs) == 1],
    )


def make_signal_forms(handler: Handler | None) -> SignalForms:
    forms = []
    for name, annotation in ((handler.signals if handler else None) or {}).items():
        schemas: dict[str, Json] = {}
        walk = _Walk(schemas, {"": annotation})
        example = walk.visit(describe_signal(annotation, "value", schemas), "")
        forms.append(SignalForm(name, msgspec.json.format(_text(example)), walk.fields))
    return SignalForms(forms)


class _Walk:
    def __init__(self, schemas: dict[str, Json], annotations: dict[str, Any]) -> None:
        """`annotations` has the type of each top-level value, by its `FormField.path`."""
        self.fields: list[FormField] = []
        self._schemas = schemas
        self._open: list[Json] = []  # A type that contains itself is shown once.
        self._formats: dict[str, str] = {}
        for path, annotation in annotations.items():
            with suppress(Exception):  # msgspec cannot describe every annotation.
                found = _formats(types.type_info(annotation), path, [])
                self._formats |= {at: name for at, name in islice(found, 10 * MAX_FIELDS) if name}

    def visit(self, given: Json, path: str, is_required: bool = True) -> Any:
        """Notes the field and those inside it, and returns its example."""
        choices = list(self._choices(given))
        chosen = next((each for each in choices if each.get("type") != "null"), choices[0])
        self.fields.append(
            FormField(
                path,
                " or ".join(dict.fromkeys(self._type(each, path) for each in choices)),
                is_required,
                _text(chosen["default"]) if "default" in chosen else None,
                list(_limits(chosen)),
                chosen.get("description"),
                [_text(value) for each in choices for value in _allowed(each)],
            )
        )
        example = self._example(chosen, path)
        if "default" in chosen:
            return chosen["default"]
        if example is _TOO_DEEP and any(each.get("type") == "null" for each in choices):
            return None
        return {} if example is _TOO_DEEP and not path.endswith("[]") else example

    def _choices(self, schema: Json) -> Iterator[Json]:
        """The members of a union, with references followed. Each has what was said of the whole."""
        schema = dict(schema) if isinstance(schema, dict) else {}
        if name := schema.pop("$ref", None):
            yield from self._choices(self._schemas.get(name.rpartition("/")[2], {}) | schema)
        elif members := schema.pop("anyOf", None) or schema.pop("oneOf", None):
            for member in members:
                yield from self._choices(member | schema)
        else:
            yield schema

    def _type(self, schema: Json, path: str) -> str:
        name = "choice" if _allowed(schema) else schema.get("type", "any")
        if name == "string":
            name = self._formats.get(path) or schema.get("format") or schema.get("contentEncoding")
        return str(name or "string")

    def _example(self, schema: Json, path: str) -> Any:
        inside = None
        if schema.get("type") in ("object", "array"):
            parts = schema.get("properties") or schema.get("prefixItems") or schema
            if any(parts is each for each in self._open) or len(self.fields) > MAX_FIELDS:
                return _TOO_DEEP
            self._open.append(parts)
            inside = (self._object if schema["type"] == "object" else self._array)(schema, path)
            self._open.pop()
        if known := schema.get("examples") or _allowed(schema):
            return known[0]
        match schema.get("type"):
            case "integer" | "number":
                return _number(schema)
            case "boolean":
                return False
            case "string":
                length = max(min(schema.get("minLength", 0), LONGEST_EXAMPLE), 4)
                text = "text".ljust(length, "x")[: schema.get("maxLength")]
                return _TEXTS.get(self._type(schema, path), text)
        return inside

    def _object(self, schema: Json, path: str) -> dict[str, Any]:
        example = {}
        for name, field in schema.get("properties", {}).items():
            is_required = name in schema.get("required", ())
            value = self.visit(field, _joined(path, name), is_required)
            # A default that the schema cannot show, such as a factory's, is left to apply.
            if is_required or "default" in field:
                example[name] = value
        if values := schema.get("additionalProperties"):
            value = self.visit(values, _joined(path, "*"))
            if not schema.get("properties"):
                example[self._key(schema, path)] = value
        return example

    def _key(self, schema: Json, path: str) -> str:
        """Most schemas are silent about keys, and a digit passes for text and for a number."""
        keys = next(self._choices(schema.get("propertyNames", {})))
        default = _TEXTS.get(
            self._formats.get(_joined(path, "*key")) or keys.get("format", ""), "1"
        )
        return str(next(iter(_allowed(keys)), default))

    def _array(self, schema: Json, path: str) -> list[Any]:
        if fixed := schema.get("prefixItems"):
            return [self.visit(each, f"{path}[{place}]") for place, each in enumerate(fixed)]
        item = self.visit(schema.get("items", {}), f"{path}[]")
        length = min(schema.get("minItems") or 1, schema.get("maxItems", LONGEST_EXAMPLE))
        if item is _TOO_DEEP:
            return []
        return [item] * min(length, max(LONGEST_EXAMPLE // len(_text(item)), 1))


_TOO_DEEP = object()
"""In place of the example of a type that contains itself, or of one past `MAX_FIELDS`."""


def _formats(node: types.Type, path: str, seen: list[types.Type]) -> Iterator[tuple[str, str]]:
    """The formats that msgspec leaves out of its schemas, by the path of their field.

    Its schemas say only "string" for a time that needs no zone, and nothing of a dict's keys.
    """
    yield path, ""  # Every node yields, so that the caller can bound the search.
    parts: list[tuple[types.Type, str]] = []
    match node:
        case types.DateTimeType(tz=tz):
            yield path, "local date-time" if tz is False else "date-time"
        case types.TimeType(tz=tz):
            yield path, "zoned time" if tz else "time"
        case types.DateType():
            yield path, "date"
        case types.UUIDType():
            yield path, "uuid"
        case types.CustomType(cls=cls):
            if (name := cls.__name__.lower().removesuffix("address")) in _TEXTS:
                yield path, name
        case types.Metadata(type=inner):
            parts = [(inner, path)]
        case types.UnionType(types=members):
            parts = [(each, path) for each in members]
        case types.CollectionType(item_type=item):
            parts = [(item, f"{path}[]")]
        case types.TupleType(item_types=items):
            parts = [(each, f"{path}[{place}]") for place, each in enumerate(items)]
        case types.DictType(key_type=key, value_type=value):
            parts = [(key, _joined(path, "*key")), (value, _joined(path, "*"))]
        case types.NamedTupleType(fields=fields) | types.StructType(fields=fields, array_like=True):
            parts = [(each.type, f"{path}[{place}]") for place, each in enumerate(fields)]
        case types.StructType() | types.DataclassType() | types.TypedDictType():
            parts = [(each.type, _joined(path, each.encode_name)) for each in node.fields]
    if not any(node is each for each in seen):
        for part, its_path in parts:
            yield from _formats(part, its_path, [*seen, node])


def _number(schema: Json) -> int | float:
    """The first of a few likely numbers that is within the limits."""
    low: Any = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
    high: Any = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
    excluded = (schema.get("exclusiveMinimum"), schema.get("exclusiveMaximum"))
    step = Fraction(str(schema.get("multipleOf", 1)))
    edges = [Fraction(str(each)) for each in (low, high) if abs(each) != math.inf]
    near = [(edge // step + more) * step for edge in edges for more in (0, 1, -1)]
    for exact in (step, *near, Fraction(sum(edges), 2)):
        number = int(exact) if exact.denominator == 1 else float(exact)
        if low <= number <= high and number not in excluded:
            return number
    return 0


def _limits(schema: Json) -> Iterator[str]:
    yield from (text.format(schema[name]) for name, text in _LIMITS.items() if name in schema)
    if values := _allowed(schema):
        yield f"one of {', '.join(map(_text, values))}"


def _allowed(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _fits(signature: Signature, example: bytes) -> bool:
    try:
        signature.accept_input(Raw(example))
    except SluicegateError:
        return False
    return True


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _text(value: Any) -> str:
    return msgspec.json.encode(value).decode()
