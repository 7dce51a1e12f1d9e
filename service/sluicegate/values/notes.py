"""What an input's JSON cannot say. Notes are stored on a second line, which no answer shows.

Keeping them apart leaves `task.input` as the plain JSON that its schema describes. Every input of
format 3 has the line break, even with no notes after it. Those of formats 1 and 2 have none.
`signature.py` adds a third line to a handler's only input.
"""

from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from sluicegate.values import payloads

Path = tuple[str | int | None, ...]
"""The keys and indexes that lead to a part of some JSON. `None` is every item of a list."""


class Notes(msgspec.Struct, omit_defaults=True):
    defaults: list[Path] = []
    """The fields that only hold their defaults, so code that lacks them may leave them out.

    An empty path is the whole value.
    """
    is_left_out: bool = False
    """Whether the whole value is the default of a parameter that the caller did not give."""
    made: list[tuple[Path, Any]] = []
    """What default factories gave for fields that were left out, so each attempt gets the same."""
    zones: list[tuple[Path, str]] = []
    """The names of the time zones of values."""
    key_zones: list[tuple[Path, str]] = []
    """The same, for the keys of dicts."""


_decode = msgspec.json.Decoder(Notes).decode
_encode = msgspec.json.Encoder(enc_hook=str.__str__).encode
_NONE = Notes()
_SHORT = 4096


def read(text: str) -> Notes:
    return _decode(text) if text else Notes()


def attach(json: str, notes: Notes) -> str:
    if notes == _NONE:
        return f"{json}\n"
    if len(json) > _SHORT:  # Many paths may repeat one long key, so measure before writing.
        noted = (*notes.made, *notes.zones, *notes.key_zones)
        paths = [*notes.defaults, *(path for path, _ in noted)]
        payloads.check_size(sum(len(str(step)) for path in paths for step in path))
    line = _encode(notes)
    payloads.check_size(len(line))
    return f"{json}\n{line.decode()}"


def without_made(stored: str) -> str:
    json, _, line = stored.partition("\n")
    notes = read(line)
    drop_made(notes)
    return attach(json, notes)


def drop_made(notes: Notes) -> None:
    made = {path for path, _ in notes.made}
    notes.made = []
    notes.zones, notes.key_zones = (
        [(path, zone) for path, zone in each if made.isdisjoint(_starts(path))]
        for each in (notes.zones, notes.key_zones)
    )


def _starts(path: Path) -> Iterator[Path]:
    return (path[: end + 1] for end in range(len(path)))


def find(data: Any, path: Path) -> Iterator[tuple[Any, Any]]:
    """Each container that a path leads to, with the path's last step, which it may not have."""
    step, rest = path[0], path[1:]
    if not rest:
        if isinstance(data, dict if isinstance(step, str) else list):
            yield data, step
    elif step is None:
        for item in data if isinstance(data, list) else ():
            yield from find(item, rest)
    elif has(data, step):
        yield from find(data[step], rest)


def has(container: Any, step: str | int) -> bool:
    if isinstance(step, str):
        return isinstance(container, dict) and step in container
    return isinstance(container, list) and step < len(container)


def remove(data: Any, paths: Collection[Path]) -> None:
    """Removes fields. A record that is written as a list ends before a removed field."""
    for path in paths:
        for container, step in find(data, path):
            if isinstance(container, dict):
                container.pop(step, None)
            else:
                del container[step:]


def shown(path: Path) -> str:
    return "".join(f".{step:.200}" if isinstance(step, str) else f"[{step}]" for step in path)
