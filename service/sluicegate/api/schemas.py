"""JSON Schemas of the API's bodies, made from the service's own types and from its handlers'."""

import inspect
import re
from typing import Any, Literal, TypeAlias

import msgspec

from sluicegate.api.failures import Failures
from sluicegate.api.form import Form
from sluicegate.api.history import History
from sluicegate.api.holdups import Holdups
from sluicegate.api.overview import Overview
from sluicegate.api.portable import portable
from sluicegate.api.requests import SubmitBody
from sluicegate.api.schedule_routes import RunBody, ScheduleBody
from sluicegate.api.steering_routes import LimitsBody, PauseBody
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.handler import Handler
from sluicegate.handlers.signature import Signature
from sluicegate.models.filters import FILTERS, MAX_IDS, WAITING_REASONS
from sluicegate.models.limits import GroupPage, LimitsPage
from sluicegate.models.names import MAX_NAME
from sluicegate.models.numbers import MAX_COUNT, MAX_SECONDS
from sluicegate.models.protocol import (
    BatchOutcome,
    BulkOutcome,
    Count,
    ScheduleRemoval,
    SignalOutcome,
)
from sluicegate.models.schedules import SchedulePage
from sluicegate.models.submits import MAX_BATCH, MAX_META, MAX_NOTE
from sluicegate.models.tasks import Attempt, Chunk, Step, TaskPage
from sluicegate.ownership.bulk import BULK_CURSOR
from sluicegate.values import pydantic_types, results, standard_types
from sluicegate.values.codec import Codec

Json: TypeAlias = dict[str, Any]

_HERE = "#/components/schemas/"
_BLANK = r"[\s\x1c-\x1f\x85\u200b\u2060\ufeff]*"
_CONTROLS = r"\x00-\x1f\x7f-\x9f\u2028\u2029"
_TEXT = {"type": "string", "minLength": 1, "not": {"pattern": f"^{_BLANK}$"}}
NAME = _TEXT | {"maxLength": MAX_NAME, "pattern": f"^[^{_CONTROLS}]+$"}
ID = NAME | {"pattern": f"^[^/{_CONTROLS}]+$", "not": {"pattern": rf"^{_BLANK}\.?\.?{_BLANK}$"}}

_NULL = {"type": "null"}
_COUNT = {"type": "integer", "minimum": 1, "maximum": MAX_COUNT}
_SPAN = {"minimum": 0.001, "maximum": MAX_SECONDS}
_GROUP = {"anyOf": [NAME, {"type": "integer", "minimum": -(2**53), "maximum": 2**53}, _NULL]}

# What the catalog checks beyond SubmitBody's types.
_LIMITS: dict[str, Json] = {
    "note": {"maxLength": MAX_NOTE},
    "priority": {"minimum": -MAX_COUNT, "maximum": MAX_COUNT},
    "delay": {"minimum": 0, "maximum": MAX_SECONDS, "description": "Seconds. Not with `run_at`."},
    "run_at": {
        "pattern": "^(19[7-9]|[2-8]|9[0-8]|99[0-8]|999[0-8])",
        "description": "With an offset, in the years 1970 to 9998. Not with `delay`.",
    },
    "key": _GROUP,
    "group": _GROUP | {"description": "Whose work it is. Groups take turns. A number is its text."},
    "expires": _SPAN | {"description": "Seconds within which it must start, once it is due."},
    "debounce": _SPAN
    | {
        "description": "Seconds to wait. It replaces the unstarted task of its kind and `key`."
        " Not with `delay`, `run_at` or `unique`."
    },
    "unique": {"description": "Answer with the unfinished task of its kind and `key`, if any."},
    "meta": {"description": f"Strings for the handler and for tools: {MAX_META:,} bytes as JSON."},
}
_STEERING: dict[str, Json] = {
    "kind": {"anyOf": [NAME, _NULL]},
    "group": _GROUP,
    "limit": {"anyOf": [_COUNT, _NULL], "description": "How many may run at once."},
    "rate": {"description": "So many starts in so many seconds, as `[100, 60]`."},
    "capacity": {"anyOf": [_COUNT, _NULL], "description": "How many roots a group may queue."},
}
# Every other field of an answer is always sent, whether or not it has a default in Python.
_SOMETIMES_LEFT_OUT = {
    "Task": ("input", "note", "result"),
    "Problem": ("field", "group"),
    "PauseBody": PauseBody.__struct_fields__,
    "LimitsBody": LimitsBody.__struct_fields__,
    "ScheduleBody": ScheduleBody.__struct_fields__,
    "RunBody": ("id",),
    "BatchOutcome": ("task", "problem"),
}


def ref(name: str) -> Json:
    return {"$ref": _HERE + name}


def escaped(name: str) -> str:
    """A user's name, in the characters that a schema's or an operation's may have."""
    return re.sub(r"[^a-zA-Z0-9_]", lambda found: f"-{ord(found[0]):x}-", name)


def signal_schema(kind: str, name: str) -> str:
    return f"{escaped(kind)}.signal.{escaped(name)}"


def describe_filters() -> dict[str, Json]:
    moment = {"type": "string", "format": "date-time"}
    return dict.fromkeys(FILTERS, NAME) | {
        "state": ref("TaskState"),
        "waiting": {"type": "string", "enum": [*WAITING_REASONS]},
        "parent": ID,
        "since": moment,
        "until": moment,
    }


def _bulk_request() -> Json:
    filters = {
        name: schema | {"description": FILTERS[name].help}
        for name, schema in describe_filters().items()
        if name != "parent"
    }
    return {
        "description": "At least one filter, or `ids`, is needed. Only roots are taken.",
        "type": "object",
        "properties": filters
        | {
            "ids": {"type": "array", "items": NAME, "maxItems": MAX_IDS},
            "dry_run": {"type": "boolean", "description": "Only count."},
            "cursor": {"type": ["string", "null"], "pattern": BULK_CURSOR},
        },
        "additionalProperties": False,
    }


def describe_bodies(catalog: Catalog) -> dict[str, Json]:
    """Every schema by name. A kind's names start with the kind, so that no two types collide."""
    schemas = _own_schemas()
    common = schemas.pop("SubmitBody")
    schemas["RunBody"]["properties"]["id"] = {"anyOf": [ID, _NULL]}
    for body in ("PauseBody", "LimitsBody"):
        for name, field in schemas[body]["properties"].items():
            field |= _STEERING[name]
    # Some tools cannot read a tuple's schema in an answer.
    pair = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
    schemas["Limits"]["properties"]["rate"] = _STEERING["rate"] | {"anyOf": [pair, _NULL]}
    requests, tasks = [], []
    theirs: dict[str, Json] = {}
    for handler in catalog.handlers.values():
        scope = escaped(handler.kind)
        signature = handler.signature
        takes = describe_inputs(signature, f"{scope}.input", theirs)
        gives = _describe(signature.result.codec, f"{scope}.result", "serialization", theirs)
        theirs[f"{scope}.Request"] = _request(handler, takes, common)
        result = {"anyOf": [gives, _NULL]} if gives else {}
        theirs |= _answers(f"{scope}.", kind={"const": handler.kind}, result=result)
        for name, annotation in (handler.signals or {}).items():
            signal, codec = signal_schema(handler.kind, name), results.for_type(annotation).codec
            theirs[signal] = _describe(codec, signal, "validation", theirs)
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
        "BatchRequest": _object(tasks=_array("TaskRequest") | {"maxItems": MAX_BATCH})
        | {"additionalProperties": False},
        "BatchOutcomes": _object(outcomes=_array("BatchOutcome")),
        "BulkRequest": _bulk_request(),
        "Attempts": _object(attempts=_array("Attempt")),
        "Steps": _object(steps=_array("Step")),
    }
    return portable(schemas | theirs)


def _own_schemas() -> dict[str, Json]:
    types = (
        SubmitBody,
        TaskPage,
        Attempt,
        Step,
        Chunk,
        BatchOutcome,
        SignalOutcome,
        Overview,
        History,
        Failures,
        Holdups,
        Form,
        ScheduleBody,
        RunBody,
        SchedulePage,
        ScheduleRemoval,
        PauseBody,
        LimitsBody,
        LimitsPage,
        GroupPage,
    )
    _, schemas = msgspec.json.schema_components(
        (*types, Count, BulkOutcome), ref_template=_HERE + "{name}"
    )
    for name, schema in schemas.items():
        fields = schema.get("properties", {})
        for field in fields:
            # msgspec cannot know that these have zones.
            if field.endswith("_at") or field in ("at", "now", "deadline"):
                fields[field]["format"] = "date-time"
        if fields:
            schema["required"] = [f for f in fields if f not in _SOMETIMES_LEFT_OUT.get(name, ())]
    return schemas


def _request(handler: Handler, takes: Json, common: Json) -> Json:
    fields = {name: field | _LIMITS.get(name, {}) for name, field in common["properties"].items()}
    fields |= {"id": ID, "priority": {"type": "integer", "default": 0} | _LIMITS["priority"]}
    fields |= {"kind": {"const": handler.kind}, "input": takes, "text": _text(takes)}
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
    return takes | _TEXT | {"minLength": max(takes.get("minLength", 1), 1)}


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


def _array(name: str) -> Json:
    return {"type": "array", "items": ref(name)}
