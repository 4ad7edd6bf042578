"""Answers that may have no body, and come with one all the same."""

import re

from aiohttp.client_proto import ResponseHandler

_BODILESS = (b"HTTP/1.1 204", b"HTTP/1.1 304", b"HTTP/1.0 204", b"HTTP/1.0 304")
_ANNOUNCES_BODY = re.compile(rb"\n(content-length:\s*0*[1-9]|transfer-encoding:)", re.IGNORECASE)


class TolerantHandler(ResponseHandler):
    """aiohttp would read such a body as a second, broken answer, and lose the first, which says that a write worked."""

    def data_received(self, data: bytes) -> None:
        starts_answer = self._payload is None or self._payload.is_eof()
        if starts_answer and (data.startswith(_BODILESS) or (self._skip_payload and data.startswith(b"HTTP/1.1 2"))):
            head, end, stray = data.partition(b"\r\n\r\n")
            data = head + end
            if stray or (not self._skip_payload and _ANNOUNCES_BODY.search(head)):
                self.force_close()  # More may follow, and would be taken for the next answer.
        super().data_received(data)
