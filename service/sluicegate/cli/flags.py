"""Makes flags from the options that `models/` declares, and reads values as people type them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, TypeVar

import click
from msgspec import UNSET, Raw

from sluicegate.cli.exits import Failure
from sluicegate.models.names import trimmed
from sluicegate.models.numbers import MAX_SECONDS
from sluicegate.models.options import Option, Syntax
from sluicegate.values.payloads import TOO_DEEP

F = TypeVar("F", bound=Callable[..., Any])

_A_TIME = "2030-01-31T09:00+01:00"
_RESTORE = "default"
_AGO = re.compile(r"(\d+(?:\.\d+)?) ?([smhd])(?: ago)?").fullmatch
_RATE = re.compile(r"(\d{1,18}) ?/ ?(?=.)(\d*\.?\d+)? ?([a-z]*)", re.ASCII).fullmatch
_SECONDS_IN = {
    name: seconds
    for seconds, names in (
        (1, ("", "s", "sec", "second", "seconds")),
        (60, ("m", "min", "minute", "minutes")),
        (3600, ("h", "hour", "hours")),
        (86_400, ("d", "day", "days")),
    )
    for name in names
}


def flag(name: str, help: str, *, has_variable: bool = False, **details: Any) -> Callable[[F], F]:
    """The flag for a Python name. `SLUICEGATE_GROUP_LIMIT` is the variable of `group_limit`."""
    if has_variable:
        details |= {"envvar": f"SLUICEGATE_{name.upper()}", "show_envvar": True}
    return click.option(f"--{name.replace('_', '-')}", help=help, **details)


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def flags_for(options: Mapping[str, Option], *names: str, **details: Any) -> Callable[[F], F]:
    """A flag for each option that is named, or for all. `details` are click's, for every flag."""

    def flag_for(name: str, option: Option) -> Callable[[F], F]:
        default = {} if option.default is None else {"default": option.default}
        return flag(name, _help(option), **_FORMS[option.constraint.form] | default | details)

    return together(*(flag_for(name, options[name]) for name in names or options))


def limit_flags(options: Mapping[str, Option]) -> Callable[[F], F]:
    """Flags whose value may also be the word "default". `read_limit` reads each."""
    return together(
        *(flag(name, _help(option), metavar=_metavar(option)) for name, option in options.items())
    )


def _help(option: Option) -> str:
    if choices := option.constraint.schema.get("enum"):
        return f"{option.help} One of {', '.join(choices)}."
    return option.help + _HINTS.get(option.constraint.form, "")


def _metavar(limit: Option) -> str:
    return "STARTS/SECONDS" if limit.constraint.form == "rate" else "COUNT"


def read_limit(name: str, limit: Option, text: str) -> Any:
    if (word := " ".join(text.lower().split())) == _RESTORE:
        return None
    if limit.constraint.form != "rate":
        if re.fullmatch("[0-9]{1,18}", word):
            return int(word)
        raise Failure(f"--{name}: {text!r} is not a whole number in digits, or {_RESTORE!r}")
    if (found := _RATE(word)) and found[3] in _SECONDS_IN:
        return int(found[1]), float(found[2] or 1) * _SECONDS_IN[found[3]]
    raise Failure(f"--{name}: {text!r} is not a rate such as 100/60 or 100/minute, or {_RESTORE!r}")


def value_flags(name: str) -> Callable[[F], F]:
    """The other ways to give a JSON value that is called `name`. `pop_value` reads them."""
    return together(
        flag("text", "Or a string, with no JSON quoting."),
        flag(f"{name}_file", "Or JSON from a file; - is standard input.", metavar="PATH"),
        flag("text_file", "Or a string from a file.", metavar="PATH"),
    )


def input_flags() -> Callable[[F], F]:
    help = "The input as JSON; several go in an object, by name."
    return together(flag("input", help, metavar="JSON"), value_flags("input"))


def pop_value(options: dict[str, Any], name: str, shown: str) -> Any:
    """Takes a value and its `value_flags` out of a command's options. With none, `UNSET`.

    `shown` is how the user wrote the value's own flag or argument.
    """
    ways = {
        shown: name,
        "--text": "text",
        f"--{name}-file": f"{name}_file",
        "--text-file": "text_file",
    }
    given = {way: text for way, key in ways.items() if (text := options.pop(key)) is not None}
    if not given:
        return UNSET
    if len(given) > 1:
        raise Failure(f"give only one of {' and '.join(given)}")
    [(option, text)] = given.items()
    source = option
    if option.endswith("-file"):
        source = "standard input" if text == "-" else text
        text = _read_file(text, source)
    return trimmed(source, text) if option.startswith("--text") else _parse(text, source)


def _read_file(path: str, source: str) -> str:
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            return str(file.read())
    except OSError as error:
        raise Failure(f"{source}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Failure(f"{source}: is not UTF-8; save it as UTF-8") from None


def _parse(text: str, source: str) -> Any:
    try:
        return json.loads(text, parse_float=Raw)  # A float would lose digits of a Decimal.
    except ValueError as error:
        raise Failure(
            f"{source}: is not JSON ({error}); for plain text, use --text or --text-file"
        ) from None
    except RecursionError:
        raise Failure(f"{source}: is {TOO_DEEP}") from None


def _read_time(name: str, text: str, refusal: str = f"not a time such as {_A_TIME}") -> datetime:
    try:
        return datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise Failure(f"{name}: {text!r} is {refusal}") from None


def _read_past(name: str, text: str) -> datetime | timedelta:
    if ago := _AGO(text.strip()):
        return timedelta(seconds=min(float(ago[1]) * _SECONDS_IN[ago[2]], MAX_SECONDS))
    refusal = f"neither a time such as {_A_TIME}, nor a while ago such as 90m, 2h or 7d"
    return _read_time(name, text, refusal)


def _read_pairs(name: str, entries: Sequence[str]) -> dict[str, str]:
    for entry in entries:
        if entry.find("=") < 1:
            raise Failure(f"{name}: {entry!r} is not NAME=VALUE")
    return dict(entry.split("=", 1) for entry in entries)


def _if_given(read: Callable[[str, Any], object]) -> Callable[..., object]:
    """A callback for click, which passes `None` or `()` for a flag that is left out."""
    return lambda _, option, given: None if given in (None, ()) else read(option.opts[0], given)


_FORMS: dict[Syntax, dict[str, Any]] = {
    "text": {},
    "names": {"metavar": "NAMES", "multiple": True, "callback": _if_given(lambda _, names: names)},
    "pairs": {"metavar": "NAME=VALUE", "multiple": True, "callback": _if_given(_read_pairs)},
    "integer": {"type": int},
    "seconds": {"metavar": "SECONDS", "type": float},
    "time": {"metavar": "TIME", "callback": _if_given(_read_time)},
    "past": {"metavar": "TIME", "callback": _if_given(_read_past)},
    "flag": {"is_flag": True},
}
_HINTS = {
    "pairs": " It may be repeated.",
    "rate": " Such as 100/60, or 100/minute.",
    "time": " Such as 2030-01-31T09:00Z.",
    "past": " Such as 2030-01-31T09:00Z, or 90m, 2h or 7d ago.",
}
