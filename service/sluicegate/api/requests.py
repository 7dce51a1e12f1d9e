"""Decodes requests: into the arguments that an operation declares, or into checked tasks."""

import codecs
import json
import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, Raw, Struct
from starlette.requests import Request

from sluicegate.api import grants
from sluicegate.api.callbacks import read_callback
from sluicegate.api.operations import REQUIRED, SIGNAL, Arguments, Body, Operation
from sluicegate.errors import InvalidRequest, TooLarge, caught
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.submits import Submits
from sluicegate.models.names import invalid, trimmed
from sluicegate.models.options import Option, json_fields
from sluicegate.models.protocol import MAX_WAIT, OUTPUT_EVENT_ID
from sluicegate.models.submits import (
    SUBMIT_OPTIONS,
    NewTask,
    TaskRequest,
    check_batch_size,
    meta_text,
    new_task,
)
from sluicegate.models.text import storable_text
from sluicegate.ownership.scopes import TaskScope
from sluicegate.values.payloads import MAX_BYTES, TOO_DEEP, Unencodable, check_finite, signal_value

T = TypeVar("T")

SubmitBody: Any = msgspec.defstruct(
    "SubmitBody",
    [
        ("kind", str | None, None),
        ("input", Raw, UNSET),
        ("text", str, UNSET),
        *json_fields({name: each for name, each in SUBMIT_OPTIONS.items() if name != "id"}),
        ("id", str, UNSET),
    ],
    bases=(TaskRequest,),
    frozen=True,
    forbid_unknown_fields=True,
)


class BatchBody(Struct, forbid_unknown_fields=True):
    tasks: list[msgspec.Raw]


_submit_decoder = msgspec.json.Decoder(SubmitBody)
_batch_decoder = msgspec.json.Decoder(BatchBody)
_any_decoder = msgspec.json.Decoder(Raw)
_SPELLINGS = {bool: "true or false", int: "a whole number"}
_NAMED_FIELD = re.compile(r"Object (?:(missing) required|contains unknown) field `(.*)`", re.DOTALL)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}").fullmatch
_TRACESTATE = re.compile(r"[ -~]{1,512}").fullmatch
_PREFERRED_WAIT = re.compile(r'(?:^|,)\s*wait\s*=\s*"?(\d{1,9}(?:\.\d+)?)', re.IGNORECASE)


async def read_arguments(operation: Operation[Any], request: Request) -> Arguments:
    """Raises `InvalidRequest`. The node checks the values in the path and in the body."""
    given, options = request.path_params | _read_query(operation, request), operation.parameters
    if isinstance(body := operation.body, Body):
        data = await read_body(request)
        if data.strip() not in (b"", b"null") or not operation.body_is_optional:
            fields = msgspec.structs.asdict(decode(_decoder_for(body), data))
            given |= {name: value for name, value in fields.items() if value is not UNSET}
        options = {**options, **body.fields}
    return Arguments(given, options)


@cache
def _decoder_for(body: Body) -> msgspec.json.Decoder[Any]:
    fields = [(name, option.json_type, UNSET) for name, option in body.fields.items()]
    return msgspec.json.Decoder(msgspec.defstruct(body.name, fields, forbid_unknown_fields=True))


def _read_query(operation: Operation[Any], request: Request) -> dict[str, Any]:
    query, given = operation.query, {}
    # A provider may add parameters of its own to a callback's URL.
    if operation.strict and not (operation is SIGNAL and grants.IN_URL in request.scope):
        for name in request.query_params:
            if name not in query and name != grants.PARAMETER:
                unknown = f"is not one of the parameters: {', '.join(query)}"
                raise invalid(name[:200], unknown if query else "belongs in the JSON body")
    for name, option in query.items():
        texts = set(request.query_params.getlist(name))
        if name == "wait":
            given[name] = min(
                read_wait(request, option.default), grants.seconds_left(request.scope)
            )
        elif len(texts) > 1:
            raise invalid(name, "is given more than once, and takes one value")
        # An HTML form sends a field that was left empty. In a write, that is a mistake.
        elif texts and (texts != {""} or operation.method != "GET"):
            given[name] = option.check_field(name, _parse(name, texts.pop(), option))
        elif option.default is REQUIRED:
            raise invalid(name, "is required")
    return given


def _parse(name: str, text: str, option: Option) -> object:
    if (expected := _SPELLINGS.get(option.constraint.json_type)) is None:
        return text
    try:
        return msgspec.convert(
            text.strip() or option.default, option.constraint.json_type, strict=False
        )
    except msgspec.ValidationError:
        raise invalid(name, f"must be {expected}") from None


async def read_body(request: Request) -> bytes:
    """Stops reading at the size limit, whether or not a length was announced."""
    chunks, size = [], 0
    while size <= MAX_BYTES:
        message = await request.receive()
        if message["type"] != "http.request":
            raise InvalidRequest("body: the client hung up before its end", "body")
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if not message.get("more_body"):
            break
        if int(request.headers.get("content-length", 0)) > MAX_BYTES:
            size = MAX_BYTES + 1
    if size > MAX_BYTES:
        raise TooLarge(f"body: is over the limit of {MAX_BYTES:,} bytes", "body")
    return b"".join(chunks).removeprefix(codecs.BOM_UTF8)


def read_submission(
    data: bytes | msgspec.Raw, catalog: Catalog, request: Request, submits: Submits
) -> NewTask:
    body = decode(_submit_decoder, data)
    new = _checked(body, catalog)
    return submits.begin(_with_trace(body, request), new) if submits.hooks else new


def _with_trace(body: TaskRequest, request: Request) -> TaskRequest:
    """Puts the W3C trace headers in the meta, for the hooks, if they are sound and they fit."""
    headers, meta = request.headers, dict(body.meta or {})
    if "traceparent" in meta or not _TRACEPARENT(parent := headers.get("traceparent", "").strip()):
        return body
    trace = {"traceparent": parent}
    if _TRACESTATE(state := ",".join(headers.getlist("tracestate"))):
        trace["tracestate"] = state
    fits = isinstance(caught(InvalidRequest, meta_text, meta | trace), str)
    return msgspec.structs.replace(body, meta=meta | trace) if fits else body


def _checked(body: Any, catalog: Catalog) -> NewTask:
    if body.id is UNSET:
        raise invalid("id", "is required")
    if body.text is UNSET:
        try:
            return new_task(body, catalog.draft(body.kind, body.input))
        except UnicodeDecodeError:
            raise invalid("body", "is not valid UTF-8") from None
    if body.input is not UNSET:
        raise invalid("text", "give either text or input, not both")
    try:
        return new_task(body, catalog.draft(body.kind, trimmed("text", body.text)))
    except InvalidRequest as error:
        if error.field != "input":
            raise
        raise type(error)("text" + str(error).removeprefix("input"), "text") from None


def read_batch(
    data: bytes, catalog: Catalog, request: Request, submits: Submits
) -> list[NewTask | InvalidRequest]:
    return [
        caught(InvalidRequest, read_submission, item, catalog, request, submits)
        for item in split_batch(data)
    ]


def split_batch(data: bytes) -> list[Raw]:
    items = decode(_batch_decoder, data).tasks
    check_batch_size(len(items))
    return items


async def read_in_scope(
    items: Sequence[bytes | Raw],
    catalog: Catalog,
    request: Request,
    submits: Submits,
    scope: TaskScope,
) -> list[NewTask | InvalidRequest]:
    """`read_submission` for each of a scoped caller's tasks. Hooks see what is to be stored."""

    def read(item: bytes | Raw) -> tuple[TaskRequest, NewTask]:
        body = decode(_submit_decoder, item)
        handler = caught(InvalidRequest, catalog.find, body.kind)
        scope.check_kind(None if isinstance(handler, InvalidRequest) else handler.kind)
        return body, _checked(body, catalog)

    def admit(body: TaskRequest, sent: NewTask) -> NewTask:
        new = scope.admit(sent, own_ids)
        body = msgspec.structs.replace(body, group=new.group, key=new.key)
        return submits.begin(_with_trace(body, request), new) if submits.hooks else new

    batch = [caught(InvalidRequest, read, item) for item in items]
    own_ids = await scope.own_ids([each[1] for each in batch if isinstance(each, tuple)])
    return [
        caught(InvalidRequest, admit, *each) if isinstance(each, tuple) else each for each in batch
    ]


async def read_signal(request: Request) -> str:
    """The value as JSON text, with every digit of its numbers."""
    data = await read_body(request)
    try:
        value: object = decode(_any_decoder, data) if data.strip() else None
    except InvalidRequest:
        content_type = request.headers.get("content-type", "")
        if grants.IN_URL not in request.scope or "json" in content_type.lower():
            raise
        value = read_callback(data, content_type)
    return signal_value(value)


def read_position(request: Request, after: int) -> tuple[int, bool]:
    """The last chunk that a reader of output has, and whether it has had the `end` event."""
    # A browser reconnects to the address that it began with, so the header overrules `after`.
    if not (last := request.headers.get("last-event-id")):
        return after, False
    if not (found := re.match(OUTPUT_EVENT_ID, last)):
        raise invalid("Last-Event-ID", "must be the id of an event of this stream")
    return int(found[2]), bool(found[1])


def read_wait(request: Request, default: float = 0) -> float:
    """Seconds from `?wait=`, or else from `Prefer: wait=`."""
    if request.scope["query_string"] and (given := request.query_params.get("wait")) is not None:
        try:
            seconds = float(given)
        except ValueError:
            seconds = math.nan
        if not seconds >= 0:
            raise invalid("wait", "must be a number of seconds, 0 or more")
        return min(seconds, MAX_WAIT)
    for name, value in request.scope["headers"]:
        if name == b"prefer" and (found := _PREFERRED_WAIT.search(value.decode("latin-1"))):
            return min(float(found[1]), MAX_WAIT)
    return default


def decode(decoder: msgspec.json.Decoder[T], data: bytes | msgspec.Raw) -> T:
    try:
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        raise _naming_the_field(str(error)) from None
    except msgspec.DecodeError as error:
        _refuse_nan(bytes(data))
        cause = f"is not valid JSON: {error}" if data else "is empty; send a JSON object"
        raise invalid("body", cause) from None
    except UnicodeDecodeError:
        raise invalid("body", "is not valid UTF-8") from None
    except RecursionError:
        raise invalid("body", TOO_DEEP) from None


def _refuse_nan(data: bytes) -> None:
    """Python and some other tools write NaN and Infinity as if JSON had them."""
    try:
        if b"NaN" in data or b"Infinity" in data:
            check_finite(json.loads(data))
    except Unencodable as error:
        field = storable_text(error.path.removeprefix("."), 200)
        raise invalid(field or "body", str(error)) from None
    except (ValueError, RecursionError):
        pass  # The body has another fault too, which `decode` reports.


def _naming_the_field(message: str) -> InvalidRequest:
    if found := _NAMED_FIELD.fullmatch(message):
        return invalid(found[2][:200], "is required" if found[1] else "is not a known field")
    cause, _, path = message.partition(" - at `$.")
    return invalid(path.removesuffix("`") or "body", cause)
