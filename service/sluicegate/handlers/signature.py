"""How to call a handler's function: its inputs, its context and its result."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

import msgspec

from sluicegate.context import Context
from sluicegate.errors import InvalidRequest
from sluicegate.handlers import payloads, pydantic_types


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
        if adapter := pydantic_types.adapter_for(self.input_type):
            self._read = adapter.validate_json
        else:
            try:
                self._read = msgspec.json.Decoder(
                    self.input_type, dec_hook=pydantic_types.load
                ).decode
            except TypeError as error:
                raise TypeError(f"the input of {name} cannot be read from JSON: {error}") from None

    def read_input(self, text: str, is_named: bool = False) -> Any:
        try:
            return self._read(text)
        except Exception as error:  # the type's own validation may raise anything
            cause, _, path = str(error).partition(" - at `$")
            path, cause = pydantic_types.describe(error) or (path.removesuffix("`"), cause)
            field = f"input{path}"
            raise InvalidRequest(f"{field}: {cause}", field) from None

    def write_result(self, value: Any) -> str:
        """Raises `payloads.Unencodable`."""
        return payloads.encode(value)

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
