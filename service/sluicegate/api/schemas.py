"""JSON Schemas of the API's bodies, made from the service's own types and from its handlers'."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import msgspec

from sluicegate.api.operations import OPERATIONS, Body, ref
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.handler import Handler
from sluicegate.handlers.signature import Signature
from sluicegate.models.filters import FILTERS
from sluicegate.models.limits import LIMIT_OPTIONS
from sluicegate.models.options import ID, NOT_BLANK, Option
from sluicegate.models.submits import MAX_BATCH, SUBMIT_OPTIONS
from sluicegate.models.tasks import Submission
from sluicegate.values import pydantic_types, results, standard_types
from sluicegate.values.codec import Codec

Json: TypeAlias = dict[str, Any]

_HERE = "#/components/schemas/"
_NULL = {"type": "null"}
_SUBSCHEMA = ("items", "additionalProperties", "propertyNames")
_SUBSCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems")
# Every other field of an answer is always sent, whether or not it has a default in Python.
_SOMETIMES_LEFT_OUT = {
    "Task": ("input", "note", "result"),
    "Problem": ("field", "group"),
    "BatchOutcome": ("task", "problem"),
}


def escaped(name: str) -> str:
    """A user's name, in the characters that a schema's or an operation's may have."""
    return re.sub(r"[^a-zA-Z0-9_]", lambda found: f"-{ord(found[0]):x}-", name)


def signal_schema(kind: str, name: str) -> str:
    return f"{escaped(kind)}.signal.{escaped(name)}"


def describe_bodies(catalog: Catalog) -> dict[str, Json]:
    """Every schema by name. A kind's names start with the kind, so that no two types collide."""
    schemas = _own_schemas()
    del schemas["BulkRequest"]["properties"]["parent"]  # A bulk call refuses this filter.
    # Some tools cannot read a tuple's schema in an answer.
    pair = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
    schemas["Limits"]["properties"]["rate"] = {
        "anyOf": [pair, _NULL],
        "description": LIMIT_OPTIONS["rate"].help,
    }
    requests, tasks = [], []
    theirs: dict[str, Json] = {}
    for handler in catalog.handlers.values():
        scope = escaped(handler.kind)
        signature = handler.signature
        takes = describe_inputs(signature, f"{scope}.input", theirs)
        gives = _describe(signature.result.codec, f"{scope}.result", "serialization", theirs)
        theirs[f"{scope}.Request"] = _request(handler, takes)
        result = {"anyOf": [gives, _NULL]} if gives else {}
        theirs |= _answers(f"{scope}.", kind={"const": handler.kind}, result=result)
        for name, annotation in (handler.signals or {}).items():
            signal = signal_schema(handler.kind, name)
            theirs[signal] = describe_signal(annotation, signal, theirs)
        requests.append(ref(f"{scope}.Request"))
        tasks.append(f"{scope}.")
    # The store may also hold kinds that only other nodes have.
    other_kind = {"type": "string"} | ({"not": {"enum": [*catalog.handlers]}} if tasks else {})
    schemas |= _answers("Other", kind=other_kind, result={})
    tasks.append("Other")
    schemas["TaskFields"] = _without(schemas["Task"], "kind", "result")
    schemas["TaskRequest"] = {"oneOf": requests} if requests else {"not": {}}
    schemas |= {
        "TaskWithResult": {"oneOf": [ref(f"{each}Task") for each in tasks]},
        "Submission": {"oneOf": [ref(f"{each}Submission") for each in tasks]},
        "BatchRequest": _object(
            tasks={"type": "array", "items": ref("TaskRequest"), "maxItems": MAX_BATCH}
        )
        | {"additionalProperties": False},
    }
    return _for_generators(schemas | theirs)


def _own_schemas() -> dict[str, Json]:
    """The schemas of what the operations answer and take, but for those that depend on a kind."""
    answers = [each.response for each in OPERATIONS if each.response is not Submission]
    _, schemas = msgspec.json.schema_components(answers, ref_template=_HERE + "{name}")
    for name, schema in schemas.items():
        fields = schema.get("properties", {})
        for field in fields:
            # msgspec cannot know that these have zones.
            if field.endswith("_at") or field in ("at", "now", "deadline"):
                fields[field]["format"] = "date-time"
        if fields:
            schema["required"] = [f for f in fields if f not in _SOMETIMES_LEFT_OUT.get(name, ())]
    for body in (each.body for each in OPERATIONS if isinstance(each.body, Body)):
        schemas[body.name] = {
            "description": body.description,
            "type": "object",
            "properties": _properties(body.fields),
            "additionalProperties": False,
        }
    return schemas


def rule_schema(option: Option) -> Json:
    """The schema of an option's values. States have a named one, which a task has too."""
    return ref("TaskState") if option is FILTERS["state"] else dict(option.constraint.schema)


def _properties(options: Mapping[str, Option]) -> Json:
    fields = {}
    for name, option in options.items():
        schema, default = rule_schema(option), option.default
        field = {"anyOf": [schema, _NULL]} if default is None else schema
        fields[name] = field | {"description": option.help}
        if default is not msgspec.UNSET:
            fields[name]["default"] = default
    return fields


def _request(handler: Handler, takes: Json) -> Json:
    fields = {"kind": {"const": handler.kind}, "input": takes, "text": _text(takes)}
    fields |= _properties(SUBMIT_OPTIONS)
    fields["id"] = {**ID.schema, "description": SUBMIT_OPTIONS["id"].help}  # Never null here.
    ways = ["input", "text"]
    rules = _clashes()
    if takes and takes.get("type") != "string":
        del fields[ways.pop()]
    else:
        rules.append({"not": {"required": ways}})
    if not handler.signature.inputs:  # openapi-fetch cannot send a type whose field is only null.
        del fields["input"]
    if any(each.is_required for each in handler.signature.inputs):
        rules.append({"anyOf": [{"required": [way]} for way in ways]})
    return {
        "title": handler.kind,
        "description": inspect.getdoc(handler.signature.function) or "",
        "type": "object",
        "properties": fields,
        "required": ["id"] if handler.default else ["id", "kind"],
        "additionalProperties": False,
        "allOf": rules,
    }


def _clashes() -> list[Json]:
    """Rules out the options that cannot go together. Each may also be null, which is none."""
    delay, run_at = _object(delay={"type": "number"}), _object(run_at={"type": "string"})
    debounce, unique = _object(debounce={"type": "number"}), _object(unique={"const": True})
    no_key = {"not": _object(key={"type": ["string", "integer"]})}
    pairs = [(delay, run_at), (unique, no_key)]
    pairs += [(debounce, other) for other in (delay, run_at, unique, no_key)]
    return [{"not": {"anyOf": [{"allOf": [*pair]} for pair in pairs]}}]


def describe_inputs(signature: Signature, scope: str, schemas: dict[str, Json]) -> Json:
    inputs = signature.inputs
    if len(inputs) <= 1:
        only = inputs[0].codec if inputs else Codec(None)
        return _describe(only, scope, "validation", schemas)
    fields = {}
    for number, each in enumerate(inputs, 1):  # A name may have letters that a schema's may not.
        schema = _describe(each.codec, f"{scope}{number}", "validation", schemas)
        if each.default_text and each.stores_default:
            schema = schema | {"default": msgspec.json.decode(each.default_text)}
        fields[each.name] = schema
    return {
        "type": "object",
        "properties": fields,
        "required": [each.name for each in inputs if each.is_required],
        "additionalProperties": False,
    }


def describe_signal(annotation: Any, scope: str, schemas: dict[str, Json]) -> Json:
    return _describe(results.for_type(annotation).codec, scope, "validation", schemas)


def _describe(
    codec: Codec,
    scope: str,
    mode: Literal["validation", "serialization"],
    schemas: dict[str, Json],
) -> Json:
    """The schema of a handler's type. Those that it refers to are added to `schemas`."""
    models: dict[int, int] = {}

    def closed(schema: Json) -> Json:
        """An input's record takes no field that it lacks."""
        is_record = mode == "validation" and "properties" in schema
        return {"additionalProperties": False} | schema if is_record else schema

    def describe_model(model: Any, adapter: Any = None) -> Json:
        if (adapter := adapter or pydantic_types.adapter_for(model)) is None:
            if name := standard_types.json_type(model):
                return {"type": name}
            return {"description": f"{model.__name__} has no schema."}
        within = f"{scope}.model{models.setdefault(id(model), len(models) + 1)}"
        schema: Json = adapter.json_schema(mode=mode, ref_template=f"{_HERE}{within}.{{model}}")
        parts = schema.pop("$defs", {})
        schemas.update({f"{within}.{name}": closed(each) for name, each in parts.items()})
        return closed(schema)

    try:
        if adapter := codec.adapter or pydantic_types.adapter_for(codec.annotation):
            return describe_model(codec.annotation, adapter)
        (schema,), parts = msgspec.json.schema_components(
            [codec.annotation], schema_hook=describe_model, ref_template=f"{_HERE}{scope}.{{name}}"
        )
    except Exception:  # any annotation may be a result's, and a model's own code may raise
        return {}
    schemas.update({f"{scope}.{name}": closed(each) for name, each in parts.items()})
    return schema


def _text(takes: Json) -> Json:
    return takes | NOT_BLANK | {"minLength": max(takes.get("minLength", 1), 1)}


def _answers(prefix: str, **fields: Json) -> dict[str, Json]:
    """A generator can add fields to an object, but can neither narrow one nor extend a union."""
    accepted = _object(accepted={"type": "boolean"})
    return {
        f"{prefix}Task": {"allOf": [ref("TaskFields"), _object(**fields)]},
        f"{prefix}Submission": {"allOf": [ref(f"{prefix}Task"), accepted]},
    }


def _without(schema: Json, *names: str) -> Json:
    return schema | {
        "properties": {
            name: each for name, each in schema["properties"].items() if name not in names
        },
        "required": [name for name in schema["required"] if name not in names],
    }


def _object(**fields: Json) -> Json:
    return {"type": "object", "properties": fields, "required": [*fields]}


def _for_generators(schemas: dict[str, Json]) -> dict[str, Json]:
    """Rewrites schemas so that client generators read them as meant. The same values stay valid.

    A generator drops a schema that it cannot read, with every schema and answer that refers to it,
    so one unusual input type would otherwise spoil a whole client.
    """
    # A generator names a class after its title, or else its key, in letters and digits only.
    rewritten, taken = {}, set()
    for name, schema in schemas.items():
        rewritten[name] = _rewrite(schema)
        title = schema["title"] if name.endswith(".Request") else name
        while (letters := re.sub(r"[\W_]", "", title).lower()) in taken or not letters:
            title += " kind"
        taken.add(letters)
        if title != name:
            rewritten[name]["title"] = title
    return rewritten


def _rewrite(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = {name: value for name, value in schema.items() if name != "title"}
    for keyword in schema.keys() & _SUBSCHEMA:
        schema[keyword] = _rewrite(schema[keyword])
    for keyword in schema.keys() & _SUBSCHEMAS:
        schema[keyword] = [_rewrite(each) for each in schema[keyword]]
    if fields := schema.get("properties"):
        required = schema.get("required", ())
        schema["properties"] = {
            name: _without_default(_rewrite(field), name in required)
            for name, field in fields.items()
        }
    if "format" in schema and "anyOf" in schema:
        format = {"format": schema.pop("format")}
        schema["anyOf"] = [
            each | format if each.get("type") == "string" else each for each in schema["anyOf"]
        ]
    if schema.get("items") is False:  # A tuple's `maxItems` says the same.
        del schema["items"]
    if schema.get("type") == "array" and "prefixItems" not in schema:
        schema.setdefault("items", {})
    if members := schema.get("anyOf"):  # A generator would make a class of a union in a union.
        schema["anyOf"] = [
            inner
            for each in members
            for inner in (each["anyOf"] if [*each] == ["anyOf"] else [each])
        ]
    values = schema.get("enum", ())
    if len({type(each) for each in values if each is not None}) > 1 or _names_collide(values):
        schema["anyOf"] = [{"const": each} for each in schema.pop("enum")]
    return schema


def _without_default(field: Any, is_required: bool) -> Any:
    """Given a `default`, one generator requires the field, and another always sends it."""
    if not isinstance(field, dict) or "default" not in field:
        return field
    default = field.pop("default")
    if default is not None and not is_required:
        text = msgspec.json.encode(default).decode()
        field["description"] = f"{field.get('description', '')} The default is `{text}`.".lstrip()
    return field


def _names_collide(values: list[Any]) -> bool:
    """Whether some values would give an enum's members one name."""
    return len({re.sub(r"[\W_]", "", str(each)).lower() for each in values}) < len(values)
