import pytest

from callgate_gateway.core.result import HttpReply, Result


@pytest.mark.parametrize(
    ("content_type", "body", "block"),
    [
        ("image/svg+xml; charset=utf-8", b"<svg/>", "text"),
        ("IMAGE/PNG; x=1", b"\xff", "image"),
        ("image/tiff", b"\xff", "resource"),
    ],
)
def test_only_what_a_model_can_see_is_an_image_block(content_type, body, block):
    assert Result.of(HttpReply(200, content_type, body)).for_mcp()["content"][0]["type"] == block
