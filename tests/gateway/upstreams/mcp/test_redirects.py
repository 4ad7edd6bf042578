import pytest
from yarl import URL

from callgate_gateway.upstreams.mcp.redirects import within_origin


@pytest.mark.parametrize(
    ("url", "location", "expected"),
    [
        ("http://a.test:81/mcp", "mcp/?x=1", "http://a.test:81/mcp/?x=1"),
        ("http://a.test/mcp", "https://A.test:443/mcp", "https://a.test/mcp"),
        ("https://a.test/mcp", "http://a.test/mcp/", "https://a.test/mcp/"),
        ("https://u:p@a.test/mcp", "https://a.test/b", "https://u:p@a.test/b"),
        ("https://a.test/mcp", "https://u:p@a.test/b", "https://a.test/b"),
        ("https://a.test/mcp", "//b.test/mcp", None),
        ("https://a.test/mcp", "https://a.test@b.test/", None),
        ("https://a.test/mcp", "https://a.test:444/mcp", None),
        ("https://a.test:444/mcp", "http://a.test:444/mcp", None),
        ("https://a.test/mcp", "wss://a.test/mcp", None),
        ("https://a.test/mcp", "https://[", None),
    ],
)
def test_credentials_stay_in_their_origin_and_never_lose_tls(url, location, expected):
    assert within_origin(URL(url), location) == (expected and URL(expected))
