"""Writes and reads the values that steps, children and signals give.

The stored text is the value's JSON, which is what people are shown. If reading that as the
annotation would give another value, notes follow that hold the value itself: see `exact.py`.
Formats 1 and 2 stored no notes. A signal always has at least their mark, which says that its JSON
is yet to be checked.
"""

import marshal
from collections.abc import Callable
from contextlib import suppress
from datetime import tzinfo
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from sluicegate.errors import InvalidRequest, TooLarge
from sluicegate.models.text import NOTES
from sluicegate.values import classes, exact, payloads, pydantic_types
from sluicegate.values.codec import Codec
from sluicegate.values.payloads import Oversized, Unencodable

MAX_NOTES = 3 * payloads.MAX_BYTES


class Inexact(Unencodable):
    """A task's result was stored as JSON alone, so no code will ever read it as it was."""


class _Notes(msgspec.Struct, omit_defaults=True):
    value: Any = None
    table: list[exact.Entry] = []
    annotation: int | None = None
    """The fingerprint of the annotation that it was returned as. A signal has none."""
    hides: bool = False
    """Whether a signal's JSON leaves out a secret or a time zone."""
    refusal: tuple[str, str] | None = None
    """The cause and the path, for a result that has no exact form."""


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(_Notes).decode


class ResultCodec:
    """Each method raises `payloads.Unencodable`."""

    def __init__(self, annotation: Any, codec: Codec) -> None:
        """`codec` reads JSON as the annotation, or as `Any` if JSON cannot be read as that."""
        self.codec = codec
        self._annotation = annotation
        self._takes_anything = codec.annotation is Any
        # Every plain value of this type reads back as it is.
        self._plain_type = dict if annotation == dict[str, Any] else annotation
        self._fingerprint = classes.fingerprint(annotation)

    def write(self, value: Any, *, or_json: bool = False) -> str:
        """Text that `read` turns into an equal value of the same type.

        With `or_json`, a value that has JSON but no such text is stored, and `read` refuses it.
        """
        is_plain = not payloads.foreign_types(value)
        json = payloads.text_of(value) if is_plain else self.codec.write_result(value)
        if is_plain and (self._takes_anything or type(value) is self._plain_type):
            return json
        try:
            if is_plain:
                if _is_same(self.codec.read_result(json.encode()), value):
                    return json
            elif not classes.is_of(value, self._annotation):
                self.codec.read_result(json.encode())  # A tuple may stand for a list, but no more.
            return json + _notes(value, _Notes(annotation=self._fingerprint), self._find)
        except Unencodable as error:
            if not or_json:
                raise
            return json + NOTES + _encode(_Notes(refusal=(str(error), error.path))).decode()

    def read(self, text: str) -> Any:
        if NOTES not in text:
            return self.codec.read_result(text.encode())
        json, _, line = text.partition(NOTES)
        if not line:
            return self._accept(json)
        notes = _decode(line)
        if notes.refusal:
            raise Inexact(*notes.refusal)
        if notes.annotation is None:
            return self._receive(json, notes)
        value = _value(notes, self._find)
        if notes.annotation != self._fingerprint and not classes.is_of(value, self._annotation):
            raise Unencodable(f"the stored {type(value).__name__} is not of the declared type")
        return value

    def settle(self, signal: str) -> str:
        """Checks a signal. What default factories add is stored too, as each run would differ."""
        value = self.read(signal)
        json = signal.partition(NOTES)[0]
        with suppress(Unencodable):  # The JSON of an object that was sent need not be readable.
            if self.codec.has_records and '"made":' in self.codec.accept(json.encode()):
                return self.write(value)
        return signal

    def _accept(self, json: str) -> Any:
        if self._takes_anything:
            return self.codec.read_json(json)
        return self.codec.read(self.codec.accept(json.encode()))

    def _receive(self, json: str, notes: _Notes) -> Any:
        """Checks a signal as an input would be. One that is of the type already stays as it is."""
        try:
            value = _value(notes, self._find)
        except Unencodable:
            if self._takes_anything or notes.hides:
                raise
            return self._accept(json)  # The sender has a class of its own for the same data.
        if self._takes_anything:
            return value
        if type(value) is self._annotation and pydantic_types.owns(self._annotation):
            return value  # Pydantic checked it when it was made.
        taken = self.codec.read(self.codec.write(value))
        return value if classes.is_of(value, self._annotation) else taken

    @cached_property
    def _find(self) -> Callable[[classes.Name], type]:
        return classes.finder(classes.in_annotation(self._annotation))


def signal_text(value: Any) -> str:
    """The text to store for a signal that is sent from Python. Raises `InvalidRequest`."""
    try:
        if not (foreign := payloads.foreign_types(value)):
            return payloads.text_of(value) + NOTES
        return payloads.encode(value) + _notes(value, _Notes(hides=tzinfo in foreign), None)
    except Unencodable as error:
        raise signal_refusal(error) from None


def signal_refusal(error: Unencodable) -> InvalidRequest:
    kind = TooLarge if isinstance(error, Oversized) else InvalidRequest
    return kind(f"value{error.path}: {error}", f"value{error.path}")


def _notes(value: Any, notes: _Notes, find: Callable[[classes.Name], type] | None) -> str:
    """Notes that are known to read back. With no `find`, the reader's classes are not known."""
    writer = exact.Writer()
    try:
        notes.value, notes.table = writer.write(value), writer.table
        notes.hides |= not find and any(map(exact.is_secret, writer.classes))
        line = _encode(notes)
    except Exception as error:  # A class's own code may raise anything.
        raise _unencodable(error) from None
    if len(line) > MAX_NOTES:
        raise Oversized(f"{len(line):,} bytes with its types, over the limit of {MAX_NOTES:,}")
    find = find or classes.finder(writer.classes)
    _value(notes, find)
    for cls, (name, _, _) in zip(writer.classes, writer.table, strict=True):
        if find(name) is not cls:
            raise Unencodable(f"another class has the name of {cls.__qualname__}")
    return NOTES + line.decode()


def _value(notes: _Notes, find: Callable[[classes.Name], type]) -> Any:
    try:
        return exact.read(notes.value, notes.table, find)
    except Exception as error:  # A class's own code may raise anything.
        raise _unencodable(error) from None


def _unencodable(error: Exception) -> Unencodable:
    if isinstance(error, RecursionError):
        return Unencodable(payloads.TOO_DEEP)
    return error if isinstance(error, Unencodable) else Unencodable(str(error))


def _is_same(read: Any, plain: Any) -> bool:
    """`==` takes 1.0 for 1. Marshal tells every type apart, and version 2 ignores identity."""
    try:
        return marshal.dumps(read, 2) == marshal.dumps(plain, 2)
    except ValueError:
        return False


@lru_cache(maxsize=1024)
def for_type(annotation: Any) -> ResultCodec:
    """Raises `TypeError` if nothing can be read as this type."""
    codec = Codec(annotation)
    codec.check_can_be_given()
    return ResultCodec(annotation, codec)
