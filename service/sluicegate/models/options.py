"""How an option is declared, and the constraints that options share.

An option is a field whose annotation carries an `Option`:

    class SubmitOptions(TypedDict, total=False):
        key: Annotated[str | None, Option(LABEL, "Tasks that share a key run one at a time.")]

Type checkers read the field's type. Everything else reads the `Option`, through `declared`: the
checks of a call, the API's bodies and their schemas, and the command line's flags and help.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import datetime
from typing import Any, Literal, TypeAlias, get_type_hints

from sluicegate.errors import InvalidRequest
from sluicegate.models.names import MAX_NAME, clean_id, clean_label, clean_name, invalid
from sluicegate.models.numbers import MAX_COUNT, MAX_SECONDS, check_count, check_rate, check_seconds
from sluicegate.models.time import to_micros

Syntax: TypeAlias = Literal[
    "text", "names", "pairs", "integer", "seconds", "rate", "time", "past", "flag"
]


@dataclass(frozen=True, slots=True)
class Constraint:
    """The values that an option takes."""

    check: Callable[[str, Any], Any]
    """Given the option's name and a value, returns the value to use, or raises `ValueError`."""
    schema: Mapping[str, Any] = field(default_factory=dict)
    """The JSON Schema of the values that `check` accepts, if the API takes them."""
    json_type: Any = str
    """The type that a JSON body's field is decoded as, before `check` sees it."""
    form: Syntax = "text"
    """How the value is typed on a command line."""


@dataclass(frozen=True, slots=True)
class Option:
    """One option. If its default is `None`, giving `None` is the same as leaving it out."""

    constraint: Constraint
    help: str
    default: Any = None

    @property
    def json_type(self) -> Any:
        return (
            self.constraint.json_type | None if self.default is None else self.constraint.json_type
        )

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the option as a field of a body."""
        described = {"description": self.help, "default": self.default}
        if self.default is None:
            return {"anyOf": [self.constraint.schema, {"type": "null"}], **described}
        return {**self.constraint.schema, **described}

    def check(self, name: str, value: Any) -> Any:
        """The value to use. Raises `ValueError`."""
        return value if value is self.default else self.constraint.check(name, value)

    def check_field(self, name: str, value: Any) -> Any:
        """`check` for a field of a request, so it raises `InvalidRequest`."""
        try:
            return self.check(name, value)
        except ValueError as error:
            raise _field_error(name, error) from None


def declared(cls: type) -> dict[str, Option]:
    """The options of a `TypedDict`, or of a dataclass with its own defaults, in their order."""
    defaults = {each.name: each.default for each in fields(cls)} if is_dataclass(cls) else {}
    return {
        name: replace(option, default=defaults.get(name, option.default))
        for name, hint in get_type_hints(cls, include_extras=True).items()
        for option in getattr(hint, "__metadata__", ())
        if isinstance(option, Option)
    }


def json_fields(options: Mapping[str, Option]) -> list[tuple[str, Any, Any]]:
    """The options as the fields of a JSON body, for `msgspec.defstruct`."""
    return [(name, option.json_type, option.default) for name, option in options.items()]


def refuse_unknown(function: str, given: Iterable[str], options: Mapping[str, Option]) -> None:
    for name in given:
        if name not in options:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def checked(
    function: str, given: Mapping[str, Any], options: Mapping[str, Option]
) -> dict[str, Any]:
    """The value of every option. Raises `TypeError` for an unknown one, or `ValueError`."""
    refuse_unknown(function, given, options)
    return {name: each.check(name, given.get(name, each.default)) for name, each in options.items()}


def _field_error(name: str, error: ValueError) -> InvalidRequest:
    """A constraint's refusal, as the error of a request."""
    if isinstance(error, InvalidRequest):
        return error
    return invalid(name, str(error).removeprefix(f"{name} "))


def count(least: int) -> Constraint:
    schema = {"type": "integer", "minimum": least, "maximum": MAX_COUNT}
    return Constraint(lambda name, value: check_count(name, value, least), schema, int, "integer")


def seconds(least: float = 0) -> Constraint:
    schema = {"type": "number", "minimum": least, "maximum": MAX_SECONDS}
    return Constraint(
        lambda name, value: check_seconds(name, value, least), schema, float, "seconds"
    )


def micros(least: float = 0) -> Constraint:
    """A request's duration, checked into the microseconds that the store counts in."""

    def check(name: str, value: object) -> int:
        try:
            return to_micros(check_seconds(name, value, least))
        except ValueError as error:
            raise _field_error(name, error) from None

    return Constraint(check, seconds(least).schema, float, "seconds")


def one_of(choices: Iterable[str]) -> Constraint:
    """One of some words, in any case."""
    by_lower_case = {choice.lower(): choice for choice in choices}

    def check(name: str, value: object) -> str:
        if (choice := by_lower_case.get(clean_name(name, value).lower())) is None:
            raise invalid(name, f"must be one of {', '.join(by_lower_case.values())}")
        return choice

    return Constraint(check, {"type": "string", "enum": [*map(str, by_lower_case.values())]})


def check_offset(name: str, moment: datetime) -> datetime:
    if moment.utcoffset() is None:
        raise invalid(name, "has no UTC offset; end it with Z or an offset such as +02:00")
    return moment


def _check_flag(name: str, value: object) -> bool:
    if type(value) is not bool:
        raise invalid(name, f"must be true or false, not {type(value).__name__}")
    return value


_BLANK = r"[\s\x1c-\x1f\x85\u200b\u2060\ufeff]*"
_CONTROLS = r"\x00-\x1f\x7f-\x9f\u2028\u2029"
NOT_BLANK = {"type": "string", "minLength": 1, "not": {"pattern": f"^{_BLANK}$"}}
_NAME = NOT_BLANK | {"maxLength": MAX_NAME, "pattern": f"^[^{_CONTROLS}]+$"}
_ID = _NAME | {"pattern": f"^[^/{_CONTROLS}]+$", "not": {"pattern": rf"^{_BLANK}\.?\.?{_BLANK}$"}}
_EXACT_INTEGER = {"type": "integer", "minimum": -(2**53), "maximum": 2**53}
_PAIR = {"prefixItems": [count(1).schema, seconds(0.001).schema], "minItems": 2, "maxItems": 2}

UNCHECKED = Constraint(lambda _, value: value)
NAME = Constraint(clean_name, _NAME)
ID = Constraint(lambda _, value: clean_id(value), _ID)
LABEL = Constraint(clean_label, {"anyOf": [_NAME, _EXACT_INTEGER]}, str | int)
FLAG = Constraint(_check_flag, {"type": "boolean"}, bool, "flag")
RATE = Constraint(
    lambda _, rate: check_rate(rate), {"type": "array"} | _PAIR, tuple[int, float], "rate"
)
