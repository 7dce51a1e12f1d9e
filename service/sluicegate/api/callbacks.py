"""Reads the body that a provider posts to a callback's URL, when it is not JSON."""

import base64
import codecs
from collections.abc import Iterable
from email.message import Message
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value
from urllib.parse import parse_qsl

from sluicegate.models.names import invalid

MAX_FIELDS = 1000
# The time to parse a part's headers grows with their length times their parameters.
MAX_HEADERS, MAX_PARAMETERS = 2000, 20


def read_callback(data: bytes, content_type: str) -> object:
    """A form as an object, and any other text as a string. Raises `InvalidRequest`."""
    try:
        headers = _headers(f"Content-Type: {content_type}")
        if headers.get_content_type() == "multipart/form-data":
            return _as_object(map(_field, _parts(data, headers.get_boundary(""))))
        text = data.decode(charset := _charset(headers))
        if headers.get_content_type() != "application/x-www-form-urlencoded":
            return text
        fields = parse_qsl(
            text,
            keep_blank_values=True,
            encoding=charset,
            errors="strict",
            max_num_fields=MAX_FIELDS,
        )
        return _as_object(fields)
    except (ValueError, LookupError, TypeError) as error:  # `email` raises each of these.
        cause = f"is not JSON, text, or a form of up to {MAX_FIELDS:,} fields: {error}"
        raise invalid("body", cause[:300]) from None


def _headers(text: str) -> Message:
    if len(text) > MAX_HEADERS or text.count(";") > MAX_PARAMETERS:
        raise ValueError(f"headers have over {MAX_HEADERS:,} characters or {MAX_PARAMETERS} ';'")
    return HeaderParser().parsestr(text)


def _charset(headers: Message) -> str:
    name = codecs.lookup(headers.get_content_charset("utf-8")).name
    if name in ("punycode", "idna"):  # Either could hold the event loop for minutes.
        raise LookupError(f"{name} is not a charset")
    return name


def _parts(data: bytes, boundary: str) -> list[bytes]:
    """Splits a multipart body at its boundaries.

    The `email` package would rewrite an attached mail, and take a truncated body for a whole one.
    """
    _, *parts = (b"\r\n" + data).split(f"\r\n--{boundary}".encode("latin-1"), MAX_FIELDS + 1)
    if not (boundary and parts and parts.pop().startswith(b"--")):
        raise ValueError("it has too many parts, or no closing boundary")
    return parts


def _field(part: bytes) -> tuple[str, object]:
    head, _, content = part.partition(b"\r\n\r\n")
    headers = _headers(head.decode().lstrip())
    name = collapse_rfc2231_value(headers.get_param("name", "", "content-disposition"))
    if (filename := headers.get_filename()) is None:
        return name, content.decode(_charset(headers))
    encoded = base64.b64encode(content).decode()
    return name, {"filename": filename, "type": headers.get_content_type(), "base64": encoded}


def _as_object(fields: Iterable[tuple[str, object]]) -> dict[str, object]:
    """A field that is repeated becomes a list."""
    values: dict[str, list[object]] = {}
    for name, value in fields:
        values.setdefault(name, []).append(value)
    return {name: each if each[1:] else each[0] for name, each in values.items()}
