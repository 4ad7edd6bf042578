"""What follows a form: it acts once however often it is sent, and its banner shows once.

Both are kept in the store under the session's cookie, so that any replica can answer, and no link can forge a banner.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Literal, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from callgate_gateway.auth.identity import hash_key
from callgate_gateway.console import browser
from callgate_gateway.core.errors import Unavailable, conflict
from callgate_gateway.store.protocol import GLOBAL, Store, Transaction

T = TypeVar("T")

_KEPT_SECONDS = 120
_UNDER_WAY = b"under way"
_POLLS, _POLL_SECONDS = 200, 0.05


class Done(msgspec.Struct, frozen=True):
    """What a form's handler gives back: the page to go to, and its banner."""

    address: str
    message: str  # Our own words, with `{}` for each name.
    names: tuple[str, ...] = ()
    tone: Literal["good", "refused"] = "good"


class Actions:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def once(self, cookie: str, path: str, form: Mapping[str, str], act: Callable[[], Awaitable[T]]) -> T | Done:
        """The same form from the same showing of a page gets the first answer. One that did not act may be resent."""
        if "form_id" not in form:
            return await act()
        entry = _entry("form", cookie, msgspec.json.encode([path, form], order="sorted").decode())
        if earlier := await self._claim(entry):
            return earlier
        kept = None
        try:
            answer = await act()
            kept = msgspec.json.encode(answer) if isinstance(answer, Done) else None
            return answer
        finally:
            await self._put(entry, kept)

    async def announce(self, cookie: str, done: Done) -> Response:
        banner_id = secrets.token_hex(6)
        await self._put(_entry("banner", cookie, banner_id), msgspec.json.encode(done))
        return browser.redirect(f"{done.address}{'&' if '?' in done.address else '?'}done={banner_id}")

    async def take_banner(self, cookie: str, banner_id: str) -> Done | None:
        entry = _entry("banner", cookie, banner_id)

        def body(txn: Transaction) -> bytes | None:
            if stored := txn.get(entry):
                txn.delete(entry)
            return stored

        stored = await self._store.transact(GLOBAL, body)
        return msgspec.json.decode(stored, type=Done) if stored else None

    async def _claim(self, entry: str) -> Done | None:
        def body(txn: Transaction) -> bytes | None:
            if (stored := txn.get(entry)) is None:
                txn.put(entry, _UNDER_WAY, _KEPT_SECONDS)
            return stored

        for _ in range(_POLLS):
            if (stored := await self._store.transact(GLOBAL, body)) != _UNDER_WAY:
                return msgspec.json.decode(stored, type=Done) if stored else None
            await asyncio.sleep(_POLL_SECONDS)
        raise conflict("This form was sent twice, and the first is still being carried out. It is not done again.")

    async def _put(self, entry: str, value: bytes | None) -> None:
        with suppress(Unavailable):  # The action is over, and must not be reported as failed.
            await self._store.transact(GLOBAL, lambda txn: txn.put(entry, value, _KEPT_SECONDS))


async def banner_shown(request: Request) -> Response:
    """An empty style sheet. Back in Chromium restores a page as it was, unless a cookie has changed since it loaded."""
    response = Response(media_type="text/css", headers=browser.HEADERS)
    browser.set_cookie(request, response, secrets.token_hex(4), _KEPT_SECONDS, name="callgate_banner")
    return response


def _entry(kind: str, cookie: str, name: str) -> str:
    return f"console-{kind}:{hash_key(f'{cookie} {name}')}"
