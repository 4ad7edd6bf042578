"""The connections to one upstream, for plain HTTP and for MCP."""

import asyncio

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from callgate_gateway.upstreams.delivery import MAX_RESULT_BYTES, Attempt

# Under the five seconds after which uvicorn and Node close an idle connection. A write sent just as they do is lost.
_IDLE_SECONDS = 4

USER_AGENT = "callgate"
_NO_TIMEOUT = aiohttp.ClientTimeout()  # The sender owns the deadline.


class Pool:
    """Uses aiohttp below its session, which would keep cookies, follow redirects and silently resend a request."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS)

    async def request(
        self, method: str, url: URL, headers: CIMultiDict[str], body: bytes | None, attempt: Attempt
    ) -> aiohttp.ClientResponse:
        request = aiohttp.ClientRequest(method, url, headers=headers, data=body, loop=self._loop)
        connection = await self._connector.connect(request, [], _NO_TIMEOUT)
        attempt.sent, response = True, None
        try:
            assert connection.protocol is not None
            connection.protocol.set_response_params(skip_payload=method == "HEAD", read_until_eof=True)
            response = await request.send(connection)
            return await response.start(connection)
        except BaseException:
            if response:
                response.close()
            connection.close()
            raise

    async def close(self) -> None:
        await self._connector.close()


async def read_body(response: aiohttp.ClientResponse, start: bytes = b"") -> bytes | None:
    """None once it is past the limit, which is counted after decompression. `start` is what was already read."""
    chunks, size = [start] if start else [], len(start)
    try:
        while chunk := await response.content.readany():
            chunks.append(chunk)
            size += len(chunk)
            if size > MAX_RESULT_BYTES:
                return None
    finally:
        if not response.closed:
            response.close()  # It has more to say, so its connection cannot be used again.
    return b"".join(chunks) if size <= MAX_RESULT_BYTES else None
