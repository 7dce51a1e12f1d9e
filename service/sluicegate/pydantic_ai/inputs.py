"""Notices when a replay gives an agent's run other inputs than its records were made with.

`deps` mixes data with clients and shared state, so only plain data is read. Only a value's type is
asked what the value is, as even `isinstance` would evaluate a lazy object.
"""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_ai import RunContext, UserPromptPart
from pydantic_ai.exceptions import UserError

MAX_PATH = 3
MAX_DEPTH = 12

_NAMING = (str, int, UUID, Enum)
_PLAIN = (*_NAMING, float, bytes, Decimal, date, time, timedelta, type(None))
_SEQUENCES = (list, tuple, deque)


def subject(run: RunContext[Any]) -> object:
    """What tells runs with one prompt apart: earlier prompts, and the names and ids in `deps`."""
    parts = (part for message in run.messages for part in message.parts)
    prompts = [part.content for part in parts if isinstance(part, UserPromptPart)]
    # Lists and dicts are left out, since tasks may share them, and so are times.
    return prompts, {
        path: each for path, each in _parts(run.deps) if issubclass(type(each), _NAMING)
    }


def state(deps: object) -> dict[str, str]:
    """A digest of each part of `deps`. The data itself may be secret, so no record has it."""
    return {_digest(name): _digest(each) for name, each in _parts(deps)}


def changed(before: Mapping[str, str], deps: object) -> dict[str, str | None]:
    """The parts that have changed, each with the digest that it had."""
    after = state(deps)
    return {each: before.get(each) for each, _ in before.items() ^ after.items()}


def check_kept(tool: str, changes: Mapping[str, str | None], deps: object) -> None:
    """Raises `UserError` if a replay, which skips the tool, has lost the tool's changes to `deps`.

    State that outlives the handler still has them, and passes.
    """
    now = state(deps)
    if any(now.get(name) == before for name, before in changes.items()):
        raise UserError(
            f"the tool {tool!r} changed `deps`, and this replay has lost that change: return the"
            " data from the tool, or make it an async def and declare it with durable=False"
        )


def _parts(deps: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The values in `deps` and in its dataclasses and models, each with its path."""

    def walk(path: tuple[Any, ...], own: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
        for name, each in list(own.items()):
            inner = _fields(each) if len(path) < MAX_PATH else None
            yield from walk((*path, name), inner) if inner else [((*path, name), each)]

    if issubclass(cls := type(deps), dict):
        return walk((), deps)
    if issubclass(cls, (*_PLAIN, *_SEQUENCES, set)):
        return walk((), {"": deps})
    return walk((), _fields(deps) or _public(getattr(deps, "__dict__", {})))


def _fields(value: Any) -> dict[str, Any]:
    if issubclass(cls := type(value), BaseModel):
        return dict(value)
    names = [each.name for each in fields(cls)] if is_dataclass(cls) else []
    return _public({name: getattr(value, name, None) for name in names})


def _public(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in attributes.items() if not name.startswith("_")}


def _digest(value: object) -> str:
    seen: dict[int, object] = {}  # It keeps each value alive, so that no id is used again.

    def text(value: Any, depth: int) -> str:
        if issubclass(cls := type(value), _PLAIN):
            return repr(value)
        if depth >= MAX_DEPTH or id(value) in seen:
            return ""
        seen[id(value)] = value
        if issubclass(cls, _SEQUENCES):
            return f"[{','.join(text(each, depth + 1) for each in list(value))}]"
        if not issubclass(cls, set | frozenset):
            value = (value if issubclass(cls, dict) else _fields(value)).items()
        return ",".join(sorted(text(each, depth + 1) for each in list(value)))

    return hashlib.sha256(text(value, 0).encode(errors="replace")).hexdigest()[:16]
