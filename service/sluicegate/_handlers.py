"""A handler: a function, how to call it, and the options it was declared with."""

import inspect
import random
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from sluicegate import _pydantic
from sluicegate._context import Context
from sluicegate._settings import check_count, check_seconds
from sluicegate.errors import InvalidRequest

MAX_BACKOFF = 3600.0
_NAME = re.compile(r"\w[\w.:-]{0,99}")


def check_name(what: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} cannot name a {what}: use up to 100 letters, digits and _ . : - (see name=)"
        )


class Signature:
    """Which parameter takes the input, which takes the context, and their types."""

    def __init__(self, function: Callable[..., Any]) -> None:
        name = getattr(function, "__name__", repr(function))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{name} is a generator; a handler returns its result")
        try:
            signature = inspect.signature(function, eval_str=True)
        except NameError as error:
            raise TypeError(f"cannot read the types of {name}: {error}") from None

        self.function = function
        self.is_async = inspect.iscoroutinefunction(function)
        self._parameters = [
            (each, _is_context(each))
            for each in signature.parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        inputs = [each for each, is_context in self._parameters if not is_context]
        if len(inputs) > 1:
            raise TypeError(
                f"{name} takes {len(inputs)} inputs; a handler takes one, and optionally a Context."
                " Put the fields in a Struct or a dataclass."
            )
        self.takes_input = bool(inputs)
        self.input_type = _annotated(inputs[0].annotation) if inputs else None
        self.result_type = _annotated(signature.return_annotation)
        self.default_input: Any = None
        if inputs:
            default = inputs[0].default
            self.default_input = msgspec.UNSET if default is inspect.Parameter.empty else default
        self._read: Callable[[str], Any]
        if adapter := _pydantic.adapter_for(self.input_type):
            self._read = adapter.validate_json
        else:
            try:
                self._read = msgspec.json.Decoder(self.input_type, dec_hook=_pydantic.load).decode
            except TypeError as error:
                raise TypeError(f"the input of {name} cannot be read from JSON: {error}") from None

    def read_input(self, text: str) -> Any:
        try:
            return self._read(text)
        except Exception as error:  # the type's own validation may raise anything
            cause, _, path = str(error).partition(" - at `$")
            path, cause = _pydantic.describe(error) or (path.removesuffix("`"), cause)
            field = f"input{path}"
            raise InvalidRequest(f"{field}: {cause}", field) from None

    def call(self, value: Any, context: Context) -> Any:
        positional, named = [], {}
        for parameter, is_context in self._parameters:
            argument = context if is_context else value
            if parameter.kind is parameter.KEYWORD_ONLY:
                named[parameter.name] = argument
            else:
                positional.append(argument)
        return self.function(*positional, **named)


def _is_context(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return parameter.name == "ctx"
    return parameter.annotation is Context or Context in typing.get_args(parameter.annotation)


def _annotated(annotation: Any) -> Any:
    return Any if annotation is inspect.Parameter.empty else annotation


@dataclass(frozen=True, slots=True)
class Handler:
    kind: str
    signature: Signature
    default: bool
    retries: int
    backoff: float
    timeout: float | None
    process: bool
    rerun: bool
    limit: int | None
    rate: tuple[int, float] | None

    def __post_init__(self) -> None:
        check_name("kind", self.kind)
        check_count("retries", self.retries, 0)
        check_seconds("backoff", self.backoff)
        if self.timeout is not None:
            check_seconds("timeout", self.timeout, 0.001)
        if self.limit is not None:
            check_count("limit", self.limit, 1)
        if self.rate is not None:
            if not isinstance(self.rate, tuple) or len(self.rate) != 2:
                raise ValueError(f"rate is (starts, seconds), such as (10, 60), not {self.rate!r}")
            check_count("rate's starts", self.rate[0], 1)
            check_seconds("rate's period", self.rate[1], 0.001)
        if self.process and self.signature.is_async:
            raise TypeError(f"{self.kind}: process=True needs a plain def, not an async def")
        if self.process and "<" in getattr(self.signature.function, "__qualname__", ""):
            raise TypeError(f"{self.kind}: process=True needs a function at a module's top level")

    def retry_delay(self, failures: int) -> float:
        """Seconds to wait after that many failures: doubling, jittered upwards, and capped."""
        doubled: float = self.backoff * 2 ** min(failures - 1, 64)
        ceiling = max(MAX_BACKOFF, self.backoff)
        return min(doubled, ceiling) * random.uniform(1, 1.25)
