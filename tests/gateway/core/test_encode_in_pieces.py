import msgspec
import pytest

from callgate_gateway.core.offload import PIECE_BYTES, encode_in_pieces

ROWS = [{"id": n, "tags": [], "note": 'a "b"\n'} for n in range(1000)]


@pytest.mark.parametrize(
    "value",
    [
        {"content": [{"text": 'é"\\\n😀' * (PIECE_BYTES // 2)}], "structuredContent": {"rows": ROWS}},
        {f'key "{n}"': n for n in range(513)},
        [[[[[[[[ROWS]]]]]]], {}, [], "", None, 1.5, 10**30, (1, 2), {7: msgspec.Raw(b"1.00")}],
    ],
    ids=["a long result", "many keys", "deep and odd values"],
)
def test_the_pieces_make_the_same_bytes_as_one_step(value):
    assert encode_in_pieces(value) == msgspec.json.encode(value)
