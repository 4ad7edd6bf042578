"""Fetching a document that the settings name, such as a key set."""

import asyncio
import ssl
from collections.abc import Mapping

import httpx


async def download(url: str, max_bytes: int, headers: Mapping[str, str] = {}) -> tuple[int, bytes]:
    """The status and, for a 200, the content up to just past `max_bytes`. The caller sets the deadline.

    It connects as calls to a tool do: with the system's certificates, no proxy, and no redirect that could carry the
    headers elsewhere. Raises httpx.HTTPError or httpx.InvalidURL.
    """
    sent = httpx.Headers({"User-Agent": "callgate"}, encoding="utf-8")
    sent.update({**headers, "Accept-Encoding": "identity"})  # Uncompressed, so that the limit bounds memory too.
    content = bytearray()
    async with await asyncio.to_thread(_new_client) as client, client.stream("GET", url, headers=sent) as response:
        if response.status_code == 200:
            async for chunk in response.aiter_raw():
                content += chunk
                if len(content) > max_bytes:
                    break
    return response.status_code, bytes(content)


def _new_client() -> httpx.AsyncClient:
    return httpx.AsyncClient(verify=ssl.create_default_context(), trust_env=False, timeout=None)
