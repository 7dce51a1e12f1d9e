"""Reads requests: bodies into checked tasks, and query parameters into values."""

import codecs
import json
import math
import re
from typing import TypeVar

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType
from starlette.requests import Request

from sluicegate.errors import InvalidRequest, TooLarge, caught
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.submits import Submits
from sluicegate.models.filters import FILTERS, Filter, check_filters
from sluicegate.models.names import invalid, trimmed
from sluicegate.models.protocol import END, MAX_CHUNK
from sluicegate.models.submits import NewTask, TaskRequest, check_batch_size, meta_text, new_task
from sluicegate.models.text import storable_text
from sluicegate.values.payloads import MAX_BYTES, TOO_DEEP, Unencodable, check_finite, signal_value

T = TypeVar("T")

MAX_WAIT = 3600.0
OUTPUT_EVENT_ID = f"^({END}-)?([0-9]{{1,9}})$"


class SubmitBody(TaskRequest, frozen=True, forbid_unknown_fields=True):
    """It inherits every option. Those named here have other forms in JSON than in Python."""

    kind: str | None = None
    input: Raw = UNSET  # type: ignore[assignment]
    id: str = UNSET  # type: ignore[assignment]
    priority: int | float = 0  # type: ignore[assignment]
    delay: float | None = None
    key: str | int | None = None
    group: str | int | None = None
    expires: float | None = None
    debounce: float | None = None
    text: str | UnsetType = UNSET


class BatchBody(Struct, forbid_unknown_fields=True):
    tasks: list[msgspec.Raw]


_FILTER_TYPES = dict.fromkeys(("group", "key"), str | int | None)
BulkBody = msgspec.defstruct(
    "BulkBody",
    [
        *((name, _FILTER_TYPES.get(name, str | None), None) for name in (*FILTERS, "cursor")),
        ("ids", list[str] | None, None),
        ("dry_run", bool, False),
    ],
    forbid_unknown_fields=True,
)

_bulk_decoder = msgspec.json.Decoder(BulkBody)
_submit_decoder = msgspec.json.Decoder(SubmitBody)
_batch_decoder = msgspec.json.Decoder(BatchBody)
_any_decoder = msgspec.json.Decoder(Raw)
_NAMED_FIELD = re.compile(r"Object (?:(missing) required|contains unknown) field `(.*)`", re.DOTALL)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}").fullmatch
_TRACESTATE = re.compile(r"[ -~]{1,512}").fullmatch
_PREFERRED_WAIT = re.compile(r'(?:^|,)\s*wait\s*=\s*"?(\d{1,9}(?:\.\d+)?)', re.IGNORECASE)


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


def _with_trace(body: SubmitBody, request: Request) -> SubmitBody:
    """Puts the W3C trace headers in the meta, for the hooks, if they are sound and they fit."""
    headers, meta = request.headers, dict(body.meta or {})
    if "traceparent" in meta or not _TRACEPARENT(parent := headers.get("traceparent", "").strip()):
        return body
    trace = {"traceparent": parent}
    if _TRACESTATE(state := ",".join(headers.getlist("tracestate"))):
        trace["tracestate"] = state
    fits = isinstance(caught(InvalidRequest, meta_text, meta | trace), str)
    return msgspec.structs.replace(body, meta=meta | trace) if fits else body


def _checked(body: SubmitBody, catalog: Catalog) -> NewTask:
    if body.id is UNSET:  # type: ignore[comparison-overlap]
        raise invalid("id", "is required")
    if body.text is UNSET:
        try:
            return new_task(body, catalog.draft(body.kind, body.input))
        except UnicodeDecodeError:
            raise invalid("body", "is not valid UTF-8") from None
    if body.input is not UNSET:  # type: ignore[comparison-overlap]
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
    items = decode(_batch_decoder, data).tasks
    check_batch_size(len(items))
    return [
        caught(InvalidRequest, read_submission, item, catalog, request, submits) for item in items
    ]


def read_bulk(data: bytes) -> tuple[Filter, bool, str | None]:
    """The filter, whether it is a dry run, and the cursor. A blank filter is an error here."""
    fields = msgspec.structs.asdict(decode(_bulk_decoder, data))
    ids, dry_run, cursor = map(fields.pop, ("ids", "dry_run", "cursor"))
    return check_filters(fields, ids=ids), dry_run, cursor


def read_filter(request: Request, *others: str) -> tuple[Filter, str | None]:
    """The filter and the cursor. An empty parameter, as a form sends it, is left out."""
    allow_only(request, *FILTERS, "roots", "cursor", *others)
    given = request.query_params
    for name in FILTERS:
        if len(set(given.getlist(name))) > 1:
            raise invalid(name, "is given more than once, and takes one value")
    filters = {name: given.get(name) or None for name in FILTERS}
    roots = read_option(request, "roots", False)
    return check_filters(filters, roots=roots), given.get("cursor") or None


def read_signal(data: bytes) -> str:
    """The value as JSON text, with every digit of its numbers."""
    return signal_value(decode(_any_decoder, data) if data.strip() else None)


def read_place(request: Request) -> tuple[int, bool]:
    """The last chunk that a reader of output has, and whether it has been told of the end."""
    # A browser reconnects to the address that it began with, so the header comes first.
    if last := request.headers.get("last-event-id"):
        if not (found := re.match(OUTPUT_EVENT_ID, last)):
            raise invalid("Last-Event-ID", "must be the id of an event of this stream")
        return int(found[2]), bool(found[1])
    if not 0 <= (after := read_option(request, "after", 0)) <= MAX_CHUNK:
        raise invalid("after", "must be the number of a chunk, or 0")
    return after, False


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


def allow_only(request: Request, *names: str) -> None:
    """A misspelt filter must not pass for no filter."""
    for name in request.query_params:
        if name not in names:
            raise invalid(name[:200], f"is not one of the parameters: {', '.join(names)}")


def read_option(request: Request, name: str, default: T) -> T:
    """A query parameter of the default's type."""
    if not (given := request.query_params.get(name, "").strip()):
        return default
    try:
        return msgspec.convert(given, type(default), strict=False)
    except msgspec.ValidationError:
        expected = "true or false" if isinstance(default, bool) else "a whole number"
        raise invalid(name, f"must be {expected}") from None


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
        pass  # It has another fault too, which the caller reports.


def _naming_the_field(message: str) -> InvalidRequest:
    if found := _NAMED_FIELD.fullmatch(message):
        return invalid(found[2][:200], "is required" if found[1] else "is not a known field")
    cause, _, path = message.partition(" - at `$.")
    return invalid(path.removesuffix("`") or "body", cause)
