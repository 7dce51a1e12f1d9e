"""Makes and reads grants: tokens that carry an `Access` until a set time.

A grant is stored nowhere. It is sealed with the store's secret, so any node can open it, and its
holder can neither read nor change it. A scoped caller's cursors are sealed in the same way.
"""

import hashlib
import hmac
import math
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from sluicegate.errors import AccessDenied, TooLarge
from sluicegate.models.access import Access, bounds_of
from sluicegate.models.protocol import GRANT_PREFIX, MAX_GRANT, IssuedGrant
from sluicegate.models.time import to_datetime, to_micros
from sluicegate.store.interface import Store

Purpose = Literal["grant", "cursor"]

_TAG = 16  # bytes


class Grant(msgspec.Struct, array_like=True):
    bounds: dict[str, Any]
    expires_at: float
    tree: int | None  # The task's sequence number, so that no later task of its id is covered.


class Grants:
    def __init__(self, store: Store, clock: Callable[[], float] | None) -> None:
        self._store = store
        self._clock = clock or time.time
        self._secret: bytes | None = None

    async def issue(
        self, access: Access, seconds: float, tree: int | None, granter: Grant | None = None
    ) -> IssuedGrant:
        """The new grant expires no later than `granter`. Raises `TooLarge` or `Unavailable`."""
        expires_at = min(self._clock() + seconds, granter.expires_at if granter else math.inf)
        grant = Grant(bounds_of(access), expires_at, tree)
        token = GRANT_PREFIX + await self.seal("grant", msgspec.json.encode(grant))
        if len(token) > MAX_GRANT:
            raise TooLarge(f"kinds: make a grant of over {MAX_GRANT:,} characters", "kinds")
        return IssuedGrant(token, to_datetime(to_micros(grant.expires_at)))

    async def read(self, token: str) -> Grant:
        """Raises `AccessDenied` for a token that is not a live grant, or `Unavailable`."""
        if (data := await self.unseal("grant", token.removeprefix(GRANT_PREFIX))) is None:
            raise AccessDenied("the grant is not whole, or is another store's")
        self.seconds_left(grant := msgspec.json.decode(data, type=Grant))
        return grant

    def seconds_left(self, grant: Grant) -> float:
        """Raises `AccessDenied` if there are none."""
        if (left := grant.expires_at - self._clock()) <= 0:
            raise AccessDenied("the grant has expired")
        return left

    # Sealing is the SIV construction: the data's HMAC is both its signature and the nonce of the
    # key stream that hides it. The standard library has no cipher, so SHAKE makes that stream.

    async def seal(self, purpose: Purpose, data: bytes) -> str:
        tag = await self._tag(purpose, data)
        return urlsafe_b64encode(tag + await self._mask(tag, data)).rstrip(b"=").decode()

    async def unseal(self, purpose: Purpose, text: str) -> bytes | None:
        """The data, or None unless `seal` made exactly this text for the purpose."""
        try:
            sealed = urlsafe_b64decode(text + "==")
        except ValueError:
            return None
        data = await self._mask(sealed[:_TAG], sealed[_TAG:])
        return data if hmac.compare_digest(await self.seal(purpose, data), text) else None

    async def _tag(self, purpose: Purpose, data: bytes) -> bytes:
        return hmac.digest(await self._key(purpose), data, "sha256")[:_TAG]

    async def _mask(self, tag: bytes, data: bytes) -> bytes:
        stream = hashlib.shake_256(await self._key("mask") + tag).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))

    async def _key(self, use: str) -> bytes:
        self._secret = self._secret or await self._store.secret()
        return hmac.digest(self._secret, use.encode(), "sha256")
