import pytest

from callgate_gateway.core.prefer import Prefer, read_prefer


@pytest.mark.parametrize(
    ("headers", "read"),
    [
        (["wait=10"], Prefer(10)),
        (["wait=0"], Prefer(0)),
        (['Respond-Async, WAIT = "10"; x=1'], Prefer(10, respond_async=True)),
        (["handling=lenient", "wait=5", "wait=9"], Prefer(5)),
        (['note="a, wait=7, respond-async, \\" b", wait=3'], Prefer(3)),
        (["return=minimal; wait=7"], Prefer()),
        (["wait=" + "9" * 5000], Prefer(3600)),
        *(([text], Prefer()) for text in ("", ",,", "wait", "wait=-1", "wait=1.5", "wait=soon", "wait=²", '"\\')),
    ],
)
def test_preferences_are_read_as_the_rfc_says(headers, read):
    assert read_prefer(headers) == read
