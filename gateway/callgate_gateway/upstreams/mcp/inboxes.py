"""Sorting a stream that carries the answers to many requests."""

import asyncio

from callgate_gateway.upstreams.delivery import Attempt, Fault
from callgate_gateway.upstreams.mcp.channel import Channel, ChannelError, Message, addressee, garbled, too_large
from callgate_gateway.upstreams.mcp.framing import EDGE_BYTES, Overlong
from callgate_gateway.upstreams.mcp.messages import Repaired, id_of_unreadable, is_json_rpc, is_log_line, read_messages

MAX_QUEUED_PROGRESS = 256

Inbox = asyncio.Queue[Message | ChannelError]


class InboxChannel(Channel):
    def __init__(self) -> None:
        super().__init__()
        self._inboxes: dict[int | None, Inbox] = {}  # By request id.

    def _receive(self, data: bytes | Overlong) -> None:
        if isinstance(data, Overlong):
            self._fail(id_of_unreadable(data.head, data.tail), too_large())
        elif messages := read_messages(data):
            for message in filter(is_json_rpc, messages):
                if not is_log_line(message):
                    self._sort(message)
        else:
            self._fail(id_of_unreadable(data[:EDGE_BYTES], data[-EDGE_BYTES:]), garbled("it is not JSON"))

    def _sort(self, message: Message, attempt: Attempt | None = None) -> None:
        """`attempt` is the one on whose own stream it came."""
        if (request_id := addressee(message)) is None:
            self._handle_unprompted(message, attempt)
        elif (inbox := self._inboxes.get(request_id)) and inbox.qsize() < MAX_QUEUED_PROGRESS + (
            "method" not in message
        ):
            inbox.put_nowait(message)

    def _fail(self, request_id: int | None, error: ChannelError) -> None:
        if inbox := self._inboxes.get(request_id):
            inbox.put_nowait(error)

    def _drop_all(self, problem: str) -> None:
        for inbox in self._inboxes.values():
            inbox.put_nowait(ChannelError(problem, Fault.DROPPED))

    async def _await_answer(self, inbox: Inbox, attempt: Attempt) -> Message:
        while not isinstance(received := await inbox.get(), ChannelError):
            if "method" not in received:
                return noted(received, attempt)
            await self._pass_on(received, attempt)
        raise received


def noted(answer: Message, attempt: Attempt) -> Message:
    if isinstance(answer, Repaired):
        attempt.notes += [note for note in answer.notes if note not in attempt.notes]
    return answer
