"""Pairs the inputs of a replayed `map` with the children that an earlier run stored.

The stored text of one input may differ between runs, as a handler's defaults or the format change.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Sequence
from hashlib import blake2b
from typing import Any, TypeVar

import msgspec

from sluicegate.errors import InvalidRequest
from sluicegate.handlers.catalog import Catalog
from sluicegate.models.tasks import TaskDraft
from sluicegate.values import payloads

T = TypeVar("T")

_AT_ONCE = 500
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder(enc_hook=str.__str__, order="deterministic").encode


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Iterates with pauses, so that a large map does not hold up the event loop."""
    for count, item in enumerate(items, 1):
        yield item
        if count % _AT_ONCE == 0:
            await asyncio.sleep(0)


def digest(parts: Iterable[bytes]) -> str:
    return blake2b(b"\n".join(parts), digest_size=12).hexdigest()


def given_key(catalog: Catalog, draft: TaskDraft) -> bytes:
    """What the caller gave, without defaults or the order of dicts. A draft's sets are sorted."""
    given = catalog.find(draft.kind).signature.given_data(draft.input, draft.is_named)
    return _encode([draft.kind, given])


async def pair(
    catalog: Catalog, wanted: Sequence[TaskDraft], stored: Sequence[TaskDraft]
) -> dict[int, int]:
    """The index in `stored` for each index in `wanted` that has one. Equal inputs pair in order.

    The closest match wins: the same text, then the same values, then the same but for defaults.
    """
    pairs: dict[int, int] = {}
    for key_of in (_text_key, _value_key, given_key):
        if len(pairs) == min(len(wanted), len(stored)):
            break
        taken = set(pairs.values())
        free: dict[Hashable, deque[int]] = defaultdict(deque)
        async for index, draft in paced(enumerate(stored)):
            if index not in taken:
                free[_key_or_none(key_of, catalog, draft)].append(index)
        free.pop(None, None)
        async for index, draft in paced(enumerate(wanted)):
            if index not in pairs and (found := free.get(_key_or_none(key_of, catalog, draft))):
                pairs[index] = found.popleft()
    return pairs


def _text_key(catalog: Catalog, draft: TaskDraft) -> TaskDraft:
    return draft


def _value_key(catalog: Catalog, draft: TaskDraft) -> bytes:
    """What this code's handler would get. Format 2 has no notes to say which parts are defaults."""
    values = catalog.find(draft.kind).signature.read_input(draft.input, draft.is_named)
    return _encode([draft.kind, *map(_plain, values)])


def _plain(value: Any) -> Any:
    try:
        return _decode(payloads.as_input(value))
    except payloads.Unencodable:  # A default, such as a sentinel, need not have a JSON form.
        return {"": repr(value)}


def _key_or_none(
    key_of: Callable[[Catalog, TaskDraft], Hashable], catalog: Catalog, draft: TaskDraft
) -> Hashable:
    try:
        return key_of(catalog, draft)
    except InvalidRequest:  # Other code stored the draft, for a handler that has changed or gone.
        return None
