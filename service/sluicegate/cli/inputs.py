"""Values and times, from the options of `submit`, `set-schedule` and `signal`."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import click
from msgspec import UNSET, Raw

from sluicegate.cli.exits import Failure
from sluicegate.models.names import trimmed
from sluicegate.values.payloads import TOO_DEEP


def read_input(**options: str | None) -> Any:
    """The value of whichever option was given. A name in capitals is an argument's."""
    given = {
        name if name.isupper() else f"--{name.replace('_', '-')}": text
        for name, text in options.items()
        if text is not None
    }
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


def read_time(text: str | None) -> datetime | None:
    try:
        return None if text is None else datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise Failure(f"--run-at: {text!r} is not a time such as 2030-01-31T09:00+01:00") from None


def read_meta(entries: Sequence[str]) -> dict[str, str] | None:
    for entry in entries:
        if entry.find("=") < 1:
            raise Failure(f"--meta: {entry!r} is not NAME=VALUE")
    return dict(entry.split("=", 1) for entry in entries) or None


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
