"""Writes and reads the values that steps, children and signals give.

The stored text is the value's JSON, which is what people are shown. If reading that as the
annotation might give another value, it is followed by `NOTES` and a snapshot of the value itself:
see `snapshots.py`. Formats 1 and 2 stored only the JSON. A signal always has `NOTES`, and with
nothing after that, its JSON is yet to be validated.
"""

import marshal
from collections.abc import Callable
from contextlib import suppress
from datetime import tzinfo
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from sluicegate.models.text import NOTES
from sluicegate.values import hints, notes, payloads, pydantic_types, snapshots
from sluicegate.values.codec import Codec
from sluicegate.values.payloads import Oversized, Unencodable
from sluicegate.values.reader import refusal

MAX_NOTES = 3 * payloads.MAX_BYTES  # A value with a higher limit has more, in proportion.


class Inexact(Unencodable):
    """A task's result was stored as JSON alone, so no code will ever read it as it was."""


class _Snapshot(msgspec.Struct, omit_defaults=True):
    value: Any = None
    table: list[snapshots.Entry] = []
    annotation: int | None = None
    """The fingerprint of the annotation that it was returned as. A signal has none."""
    hides: bool = False
    """Whether a signal's JSON leaves out a secret or a time zone."""
    refusal: tuple[str, str] | None = None
    """The cause and the path, for a result that has no snapshot."""


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(_Snapshot).decode


class ResultCodec:
    """Each method raises `payloads.Unencodable`."""

    def __init__(self, annotation: Any, codec: Codec) -> None:
        """`codec` reads JSON as the annotation, or as `Any` if JSON cannot be read as that."""
        self.codec = codec
        self._annotation, self._read_json = annotation, codec.reader.read_output
        self._takes_anything = codec.annotation is Any
        # Every plain value of this type reads back as it is.
        self._plain_type = dict if annotation == dict[str, Any] else annotation
        self._fingerprint = snapshots.fingerprint(annotation)

    def write(self, value: Any, *, or_json: bool = False, limit: int = payloads.MAX_BYTES) -> str:
        """Text that `read` turns into an equal value of the same type.

        With `or_json`, a value that has JSON but no such text is stored, and `read` refuses it.
        """
        special = payloads.special_types(value, limit)
        json = self._json(value, special, limit) if special else payloads.text_of(value, limit)
        if not special and (self._takes_anything or type(value) is self._plain_type):
            return json
        try:
            if not special:
                if _is_identical(self._read_json(json.encode()), value):
                    return json
            elif not hints.matches(self._hint, value):
                self._read_json(json.encode())  # A tuple may stand for a list, but no more.
            return json + _take(value, _Snapshot(annotation=self._fingerprint), self._find, limit)
        except Unencodable as error:
            if not or_json:
                raise
            return json + NOTES + _encode(_Snapshot(refusal=(str(error), error.path))).decode()

    def read(self, text: str) -> Any:
        if NOTES not in text:
            return self._read_json(text.encode())
        json, _, line = text.partition(NOTES)
        if not line:
            return self._accept(json)
        snapshot = _decode(line)
        if snapshot.refusal:
            raise Inexact(*snapshot.refusal)
        if snapshot.annotation is None:
            return self._receive(json, snapshot)
        value = _restore(snapshot, self._find)
        if snapshot.annotation != self._fingerprint and not hints.matches(self._hint, value):
            raise Unencodable(f"the stored {type(value).__name__} is not of the declared type")
        return value

    def settle(self, signal: str) -> str:
        """Validates a signal, and keeps what default factories add for each replay."""
        value = self.read(signal)
        json, has_fields = signal.partition(NOTES)[0], self.codec.reader.traits.has_fields
        with suppress(Unencodable):  # The JSON of an object that was sent need not be readable.
            if has_fields and notes.HAS_GENERATED in self.codec.accept(json.encode()):
                return self.write(value)
        return signal

    def _json(self, value: Any, special: set[type], limit: int) -> str:
        traits = self.codec.reader.traits
        if traits.has_pydantic and traits.convert_bytes and special & {bytes, bytearray}:
            with suppress(Unencodable):  # Finished work must not fail for missing its annotation.
                value = traits.convert_bytes(value)
        return payloads.encode(value, special, limit)

    def _accept(self, json: str) -> Any:
        if self._takes_anything:
            return self.codec.reader.read(json)
        return self.codec.read(self.codec.accept(json.encode()))

    def _receive(self, json: str, snapshot: _Snapshot) -> Any:
        """Checks a signal as an input would be. One that is of the type already stays as it is."""
        try:
            value = _restore(snapshot, self._find)
        except Unencodable:
            if self._takes_anything or snapshot.hides:
                raise
            return self._accept(json)  # The sender has a class of its own for the same data.
        if self._takes_anything:
            return value
        if type(value) is self._annotation and pydantic_types.owns(self._annotation):
            return value  # Pydantic checked it when it was made.
        taken = self.codec.read(self.codec.write(value))
        return value if hints.matches(self._hint, value) else taken

    @cached_property
    def _find(self) -> Callable[[snapshots.Name], type]:
        return snapshots.class_finder(hints.classes(self._hint))

    @cached_property
    def _hint(self) -> hints.Hint:
        try:
            return hints.parse(self._annotation)
        except Exception:  # An annotation is any expression.
            return hints.parse(Any)


def signal_text(value: Any) -> str:
    """The text to store for a signal that is sent from Python. Raises `InvalidRequest`."""
    try:
        if not (special := payloads.special_types(value)):
            return payloads.text_of(value) + NOTES
        json = payloads.encode(value, special)
        return json + _take(value, _Snapshot(hides=tzinfo in special), None)
    except Unencodable as error:
        raise error.for_field("value") from None


def read_reply(text: str) -> Any:
    """The value that a handler replied with, or its JSON if this process lacks one of its types."""
    try:
        return for_type(Any).read(text)
    except Unencodable:
        return msgspec.json.decode(text.partition(NOTES)[0])


def _take(
    value: Any,
    snapshot: _Snapshot,
    find: Callable[[snapshots.Name], type] | None,
    limit: int = payloads.MAX_BYTES,
) -> str:
    """A snapshot that is known to restore. With no `find`, the reader's classes are not known."""
    writer = snapshots.Writer()
    try:
        snapshot.value, snapshot.table = writer.write(value), writer.table
        snapshot.hides |= not find and any(map(pydantic_types.is_secret, writer.classes))
        line = _encode(snapshot)
    except Exception as error:  # A class's own code may raise anything.
        raise refusal(error) from None
    if len(line) > (most := MAX_NOTES * limit // payloads.MAX_BYTES):
        raise Oversized(f"{len(line):,} bytes with its types, over the limit of {most:,}")
    find = find or snapshots.class_finder(writer.classes)
    for cls, (name, _, _) in zip(writer.classes, writer.table, strict=True):
        if find(name) is not cls:
            raise Unencodable(f"another class has the name of {cls.__qualname__}")
    if not writer.is_certain:
        _restore(_decode(line), find)
    return NOTES + line.decode()


def _restore(snapshot: _Snapshot, find: Callable[[snapshots.Name], type]) -> Any:
    try:
        return snapshots.read(snapshot.value, snapshot.table, find)
    except Exception as error:  # A class's own code may raise anything.
        raise refusal(error) from None


def _is_identical(read: Any, plain: Any) -> bool:
    """`==` takes 1.0 for 1. Marshal tells every type apart, and version 2 ignores identity."""
    try:
        return marshal.dumps(read, 2) == marshal.dumps(plain, 2)
    except ValueError:
        return False


@lru_cache(maxsize=1024)
def for_type(annotation: Any) -> ResultCodec:
    """Raises `TypeError` if nothing can be read as this type."""
    codec = Codec(annotation)
    codec.reader.check_can_be_given()
    return ResultCodec(annotation, codec)
