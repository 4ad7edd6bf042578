import tracemalloc

import pytest

from callgate_gateway.upstreams.mcp.framing import Events, Lines, Overlong


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_events_are_the_same_wherever_the_stream_is_cut(ending):
    stream = b": ping\n\nid: 1\ndata:\n\nevent: message\ndata: a\ndata:b\n\ndata: c\n\n".replace(b"\n", ending)
    for cut in range(1, len(stream)):
        events = Events(100)
        assert [*events.feed(stream[:cut]), *events.feed(stream[cut:])] == [b"a\nb", b"c"]


def test_many_short_lines_cannot_make_an_event_past_the_limit():
    assert isinstance(next(Events(100).feed(b"data: x\n" * 60)), Overlong)


def test_an_endless_line_is_not_kept_and_the_next_is_whole():
    lines, chunk = Lines(100_000), b"x" * 65_536
    tracemalloc.start()
    reports = [report for _ in range(500) for report in lines.feed(chunk)]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1_000_000
    assert reports == [Overlong(head=b"x" * 256)]
    assert list(lines.feed(b"end\nnext\n")) == [Overlong(tail=b"x" * 253 + b"end"), b"next"]
