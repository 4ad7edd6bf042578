"""TLS on the listener. uvicorn's own fixes the certificate at start, and hides the socket's unsent bytes."""

import asyncio
from typing import Any

import uvloop.loop

from callgate_gateway.api.connections import Connection
from callgate_gateway.core.tls import ReloadingContext

HANDSHAKE_SECONDS = 10
_NEVER_SECONDS = 86_400  # A slow reader may still be taking its answer; `drop_stalled` is the judge of that.


class HttpsConnection(Connection):
    tcp: asyncio.Transport  # Under `transport`, which passes a large answer down whole and then counts it as sent.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(1, 0)  # This kind pauses at its limit, not above it.

    def shutdown(self) -> None:
        super().shutdown()
        self._finish_closing()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._finish_closing()

    def drop_if_stalled(self, now: float) -> int:
        self._finish_closing()
        return super().drop_if_stalled(now)

    def _unsent_bytes(self) -> int:
        return super()._unsent_bytes() + self.tcp.get_write_buffer_size()

    def _abort(self) -> None:
        self.tcp.abort()

    def _finish_closing(self) -> None:
        """Without waiting for the client's own close_notify, which an idle one never sends."""
        if self.transport.is_closing() and not super()._unsent_bytes():
            self.loop.call_soon(self.tcp.close)


class HttpsProtocol(uvloop.loop.SSLProtocol):  # type: ignore[name-defined, misc]
    """Each connection takes the certificate of its moment, so a new one disturbs none that is open."""

    def __init__(self, certificate: ReloadingContext, **for_uvicorn: Any) -> None:
        self._connection = HttpsConnection(**for_uvicorn)
        super().__init__(
            asyncio.get_running_loop(),
            self._connection,
            certificate.current(),
            None,
            server_side=True,
            ssl_handshake_timeout=HANDSHAKE_SECONDS,
            ssl_shutdown_timeout=_NEVER_SECONDS,
        )

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._connection.tcp = transport
        super().connection_made(transport)
