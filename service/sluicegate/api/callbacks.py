"""Reads the body that a provider posts to a callback's URL, when it is not JSON."""

import base64
from collections.abc import Iterable
from email import message_from_bytes, policy
from typing import Any
from urllib.parse import parse_qsl

from sluicegate.models.names import invalid

MAX_FIELDS = 1000


def read_callback(data: bytes, content_type: str) -> object:
    """A form as an object, and any other text as a string. Raises `InvalidRequest`."""
    head = f"Content-Type: {content_type}\r\n\r\n".encode("latin-1")
    try:
        header = message_from_bytes(head, policy=policy.HTTP)
        charset = header.get_content_charset("utf-8")
        if header.get_content_type() == "multipart/form-data":
            return _as_object(_parts(head + data, header.get_boundary("")))
        if header.get_content_type() != "application/x-www-form-urlencoded":
            return data.decode(charset)
        return _as_object(
            parse_qsl(
                data.decode(charset),
                keep_blank_values=True,
                encoding=charset,
                errors="strict",
                max_num_fields=MAX_FIELDS,
            )
        )
    except (ValueError, LookupError, RecursionError) as error:
        cause = f"is not JSON, text, or a form of up to {MAX_FIELDS:,} fields: {error}"
        raise invalid("body", cause[:300]) from None


def _parts(message: bytes, boundary: str) -> list[tuple[str, object]]:
    if not 0 < message.count(f"--{boundary}".encode()) <= MAX_FIELDS + 1:
        raise ValueError("it has no parts, or too many")
    parts = message_from_bytes(message, policy=policy.HTTP).iter_parts()
    return [(str(x.get_param("name", "", "content-disposition")), _value(x)) for x in parts]


def _value(part: Any) -> object:
    # An attached mail has parts of its own, and no payload to decode.
    content = part.get_payload(decode=True) or part.as_bytes().partition(b"\r\n\r\n")[2]
    if (filename := part.get_filename()) is None:
        return content.decode(part.get_content_charset("utf-8"))
    encoded = base64.b64encode(content).decode()
    return {"filename": filename, "type": part.get_content_type(), "base64": encoded}


def _as_object(fields: Iterable[tuple[str, object]]) -> dict[str, object]:
    """A field that is repeated becomes a list."""
    values: dict[str, list[object]] = {}
    for name, value in fields:
        values.setdefault(name, []).append(value)
    return {name: each if each[1:] else each[0] for name, each in values.items()}
