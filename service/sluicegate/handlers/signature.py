"""How to call a handler's function: its inputs, its context and its result.

One input is stored as its bare value, and several as an object by name. The store records which,
and a bare value has its parameter's name on a third line, so a stored task outlives a change in the
number or the order of inputs. A default is stored with a note that says so, and code that lacks
that input can still run the task.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
from msgspec import UNSET, Raw

from sluicegate.context import Context
from sluicegate.errors import InvalidRequest, caught
from sluicegate.handlers import annotations, callables, markers
from sluicegate.models.names import invalid
from sluicegate.values import equality, notes, payloads, results
from sluicegate.values.codec import Codec
from sluicegate.values.payloads import Unencodable

Written = tuple[str, bool]
"""An input's JSON and its notes, and whether they are objects by parameter name."""

_split = msgspec.json.Decoder(dict[str, Raw]).decode
_REQUIRED = inspect.Parameter.empty
_NOTHING: Written = ("null\n", True)  # A bare null would be a value for the first input.


class Input:
    """A parameter that takes its value from the task."""

    def __init__(self, parameter: inspect.Parameter, annotation: Any) -> None:
        self.name = parameter.name
        self.name_line = f"\n{parameter.name}"
        self.default = parameter.default
        self.is_required = parameter.default is _REQUIRED
        self.is_keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        self.codec = Codec(annotation)
        if self.is_required:
            self.codec.reader.check_can_be_given()

    @cached_property
    def default_text(self) -> str | None:
        """The default as JSON, for those who describe the input."""
        return self._stored_default and self._stored_default.partition("\n")[0]

    @cached_property
    def stores_default(self) -> bool:
        """Whether JSON keeps the default as it is, which is not so for a sentinel."""
        text = self._stored_default
        return text is not None and (self.codec.read(text) == self.default) is True

    @cached_property
    def takes_null(self) -> bool:
        return not isinstance(caught(Unencodable, self.codec.read, "null"), Unencodable)

    def read(self, stored: str | None) -> Any:
        """Raises `Unencodable`. A default that no longer fits gives way to this code's own."""
        if stored is not None:
            try:
                return self.codec.read(stored)
            except Unencodable:
                if self.is_required or not notes.split(stored)[1].is_omitted:
                    raise
        # Each run gets its own copy, so that one cannot change the default for the next.
        return self.codec.read(self.if_absent) if self.if_absent else self.default

    def repeats(self, new: str | None, stored: str | None) -> bool:
        """Whether two stored texts give this parameter the same value.

        A text is None if its writer lacked the parameter, or if the default has no JSON form.
        """
        if new is not None and stored is not None:
            if notes.split(new)[1].is_omitted and _is_default(stored):
                return True  # The default may have changed in between.
            return new == stored or self.codec.repeats(new, stored)
        if (given := new or stored) is None or _is_default(given):
            return True
        return equality.same(self.codec.read(given), self.default)

    def with_default_noted(self, stored: str) -> str:
        """Notes a value that is the default, so that code which lacks the input may run it."""
        return self._noted_default(False) if stored == self._stored_default else stored

    @cached_property
    def if_absent(self) -> str | None:
        """What is stored when the caller gives no value."""
        return self._noted_default(True) if self.stores_default else None

    def _noted_default(self, is_omitted: bool) -> str:
        json, noted = notes.split(self._stored_default or "")
        noted.defaults.append(())
        noted.is_omitted = is_omitted
        return notes.join(json, noted)

    @cached_property
    def _stored_default(self) -> str | None:
        try:
            return None if self.is_required else self.codec.write(self.default)
        except Unencodable:
            return None


class Signature:
    """The methods that write or read an input raise `InvalidRequest`, naming the one at fault."""

    def __init__(self, function: Callable[..., Any], name: str = "") -> None:
        name = self._name = name or getattr(function, "__name__", repr(function))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{name} is a generator; a handler returns its result")
        self.function = function
        self.is_async = callables.is_async(function)
        signature = annotations.signature_of(function)
        parameters = [
            each
            for each in signature.parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        contexts = [each for each in parameters if annotations.is_context(each, function)]
        inputs = [each for each in parameters if each not in contexts]
        if isinstance(function, functools.partial) and len(inputs) > 1:
            # What the program has bound is not for a caller to replace, or for the store to show.
            inputs = [each for each in inputs if each.name not in function.keywords]
        self.inputs = [self._input(each) for each in inputs]
        self._by_name = {each.name: each for each in self.inputs}
        self._names_taken = frozenset(self._by_name)
        self._required = frozenset(each.name for each in self.inputs if each.is_required)
        self._only = self.inputs[0] if len(self.inputs) == 1 else None
        self._context_positions = [
            parameters.index(each) for each in contexts if each.kind is not each.KEYWORD_ONLY
        ]
        self._context_names = [each.name for each in contexts if each.kind is each.KEYWORD_ONLY]
        self._keywords = [each.name for each in self.inputs if each.is_keyword_only]
        self._positional = len(self.inputs) - len(self._keywords)
        # An adapter, such as Django's, has rules about several inputs that no type can state.
        self._check_together: Callable[..., None] | None = getattr(function, "__check__", None)

    @cached_property
    def result(self) -> results.ResultCodec:
        return annotations.result_codec(self.function)

    @cached_property
    def _are_plain(self) -> bool:
        """Whether inputs that have no time zones can be read without their notes."""
        traits = [each.codec.reader.traits for each in self.inputs]
        return not (self._check_together or any(t.has_fields or t.has_pydantic for t in traits))

    def write_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Written:
        """Binds arguments as Python would, with the context left out."""
        if len(args) > self._positional:
            raise invalid(
                "input", f"{self._name} takes {self._positional} by position, not {len(args)}"
            )
        given = dict(zip(self._by_name, args, strict=False))
        for name in given.keys() & kwargs.keys():
            raise invalid(f"input.{name}", "is given twice")
        given |= kwargs
        self._check_names(given)
        if len(self.inputs) > 1:
            return self._write_named(given, Codec.write)
        return self.write_input(next(iter(given.values()), UNSET))

    def write_input(self, value: Any) -> Written:
        """Takes the value of the only input, or a mapping of several by name, or `UNSET`."""
        if only := self._only:
            if value is UNSET or (value is only.default and not only.stores_default):
                if only.is_required:
                    raise invalid("input", f"is required by {self._name!r}")
                return (only.if_absent + only.name_line, False) if only.if_absent else _NOTHING
            try:
                return only.with_default_noted(only.codec.write(value)) + only.name_line, False
            except Unencodable as error:
                raise error.for_field("input") from None
        if not self.inputs:
            if value is not UNSET and value is not None:
                raise invalid("input", f"{self._name!r} takes none")
            return _NOTHING
        if value is not UNSET and not isinstance(value, Mapping):
            raise self._not_an_object()
        return self._write_named({} if value is UNSET else value, Codec.write)

    def accept_input(self, json: Raw) -> Written:
        """`write_input` for JSON that came over HTTP."""
        if only := self._only:
            try:
                return only.with_default_noted(only.codec.accept(json)) + only.name_line, False
            except Unencodable as error:
                raise error.for_field("input") from None
        if not self.inputs:
            return self.write_input(None if bytes(json) == b"null" else json)
        try:
            given = _split(json)
        except msgspec.ValidationError:
            raise self._not_an_object() from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise invalid("input", str(error)) from None
        return self._write_named(given, Codec.accept)

    def read_input(self, text: str, is_named: bool = False) -> list[Any]:
        """The value of each input, in order, for `call`."""
        if not self.inputs and text == _NOTHING[0]:
            return []
        if (only := self._only) and not is_named and text != "null":
            is_own = text.endswith(only.name_line)
            try:
                return [only.read(text.removesuffix(only.name_line) if is_own else _bare(text)[0])]
            except Unencodable as error:
                raise error.for_field("input") from None
        if is_named and self._are_plain and notes.HAS_ZONES not in text:
            try:
                parts = _split(text.partition("\n")[0])
                if len(parts) == len(self.inputs):  # Then no note is needed, which is faster.
                    return [each.codec.reader.read(parts[each.name]) for each in self.inputs]
            except (Unencodable, KeyError, msgspec.ValidationError):
                pass  # The full reading below finds the cause, or a way round it.
        given = self._stored_inputs(text, is_named)
        values = [_read(each, given.get(each.name)) for each in self.inputs]
        if self._check_together:
            self._check_together(*values)
        return values

    def repeats(self, new: Written, stored: Written) -> bool:
        """Whether the handler would get the same arguments from both."""
        try:
            own, other = self._stored_inputs(*new), self._stored_inputs(*stored)
            return all(
                each.repeats(own.get(each.name), other.get(each.name)) for each in self.inputs
            )
        except Exception:  # The stored one no longer fits, or a type's own `==` has raised.
            return False

    def given_data(self, text: str, is_named: bool) -> dict[str, Any]:
        """The JSON data of each stored input, without the parts that only hold defaults."""
        given = {}
        for name, stored in self._stored_inputs(text, is_named).items():
            json, noted = notes.split(stored)
            given[name] = msgspec.json.decode(json)
            for pattern in noted.defaults:
                for container, step in notes.find(given, (name, *pattern)):
                    if isinstance(container, dict):  # In a list, a field's position is its name.
                        container.pop(step, None)
        return given

    def without_generated(self, text: str, is_named: bool) -> str:
        """A stored input without what default factories gave, for a schedule to keep."""

        def change(_: Codec, stored: str) -> str:
            json, noted = notes.split(stored)
            noted.drop_generated()
            return notes.join(json, noted)

        return self._change_each(text, is_named, change) if notes.HAS_GENERATED in text else text

    def with_generated(self, text: str, is_named: bool) -> str:
        """A schedule's input with new values from its default factories, for one of its runs."""
        return self._change_each(text, is_named, Codec.with_generated)

    def _change_each(self, text: str, is_named: bool, change: Callable[[Codec, str], str]) -> str:
        if not is_named:
            stored, name = _bare(text)
            taker = self._only or self._by_name.get(name)
            return f"{change(taker.codec, stored)}\n{name}" if taker and name else text
        given = _separate(text)
        for name in given.keys() & self._by_name.keys():
            given[name] = change(self._by_name[name].codec, given[name])
        return _join(given) if given else text

    def _stored_inputs(self, text: str, is_named: bool) -> dict[str, str]:
        """The stored text of each input that was given."""
        if is_named:
            given = _separate(text)
        elif text == "null" and not (self.inputs and self.inputs[0].takes_null):
            given = {}  # Formats 1 and 2 stored this for a handler that had no input.
        elif self.inputs:
            stored, name = _bare(text)
            # An only input may have been renamed. Formats 1 and 2 kept no name.
            given = {name if name and not self._only else self.inputs[0].name: stored}
        elif _is_default(_bare(text)[0]):
            given = {}
        else:
            raise invalid("input", f"{self._name!r} takes none")
        if not given.keys() <= self._by_name.keys():
            given = {k: v for k, v in given.items() if k in self._by_name or not _is_default(v)}
        self._check_names(given)
        return given

    def call(self, values: list[Any], context: Context) -> Any:
        positional = values[: self._positional]
        for position in self._context_positions:
            positional.insert(position, context)
        if not self._keywords and not self._context_names:
            return self.function(*positional)
        named = dict(zip(self._keywords, values[self._positional :], strict=True))
        return self.function(*positional, **named, **dict.fromkeys(self._context_names, context))

    def write_result(self, value: Any) -> str:
        """Raises `payloads.Unencodable`."""
        return "null" if value is None else self.result.write(value, or_json=True)

    def _input(self, parameter: inspect.Parameter) -> Input:
        where = f"the parameter {parameter.name!r} of {self._name}"
        markers.check_default(where, parameter.default)
        try:
            annotation = annotations.resolve(parameter.annotation, self.function)
            if not (marker := markers.in_annotation(annotation)):
                return Input(parameter, annotation)
        except NameError as error:
            raise TypeError(
                f"cannot read the types of {self._name}: {error}; the type of an input must exist"
                " at run time"
            ) from None
        except TypeError as error:
            raise TypeError(
                f"the input {parameter.name!r} of {self._name} cannot be read from JSON: {error}"
            ) from None
        raise markers.refusal(where, marker)

    def _write_named(self, given: Mapping[str, Any], write: Callable[[Codec, Any], str]) -> Written:
        self._check_names(given)
        texts = {}
        for each in self.inputs:
            value = given.get(each.name, UNSET)
            if each.name in given and (value is not each.default or each.stores_default):
                try:
                    texts[each.name] = each.with_default_noted(write(each.codec, value))
                except Unencodable as error:
                    raise error.for_field(f"input.{each.name}") from None
            elif each.if_absent:
                texts[each.name] = each.if_absent
        try:
            stored = _join(texts)
        except Unencodable as error:
            raise error.for_field("input") from None
        if self._check_together:
            self.read_input(stored, True)
        return stored, True

    def _check_names(self, given: Mapping[str, Any]) -> None:
        if self._required <= given.keys() <= self._names_taken:
            return
        for name in given:
            if name not in self._by_name:
                cause = f"is not an input of {self._name!r}, which takes {self._names()}"
                raise invalid(f"input.{name!s:.200}", cause)
        for each in self.inputs:
            if each.is_required and each.name not in given:
                raise invalid(f"input.{each.name}", f"is required by {self._name!r}")

    def _not_an_object(self) -> InvalidRequest:
        return invalid("input", f"must be an object, as {self._name!r} takes {self._names()}")

    def _names(self) -> str:
        return ", ".join(self._by_name) or "none"


def _join(inputs: Mapping[str, str]) -> str:
    """Several stored inputs as one: an object of their JSON, and an object of their notes."""
    texts, lines = [], []
    for name, stored in inputs.items():  # A parameter's name needs no escaping.
        text, _, line = stored.partition("\n")
        texts.append(f'"{name}":{text}')
        if line:
            lines.append(f'"{name}":{line}')
    json, line = f"{{{','.join(texts)}}}", f"{{{','.join(lines)}}}" if lines else ""
    payloads.check_size(max(len(json.encode()), len(line)))
    return f"{json}\n{line}"


def _separate(stored: str) -> dict[str, str]:
    text, line_break, line = stored.partition("\n")
    if text == "null":
        return {}
    inputs = {name: str(each, "utf-8") + line_break for name, each in _split(text).items()}
    for name, each in _split(line).items() if line else ():
        inputs[name] += str(each, "utf-8")
    return inputs


def _bare(text: str) -> tuple[str, str]:
    """A bare value with its notes, and its parameter's name."""
    stored, _, name = text.rpartition("\n")
    return (stored, name) if "\n" in stored else (text, "")


def _is_default(stored: str) -> bool:
    return () in notes.split(stored)[1].defaults


def _read(one: Input, text: str | None) -> Any:
    try:
        return one.read(text)
    except Unencodable as error:
        raise error.for_field(f"input.{one.name}") from None
