import pytest


@pytest.fixture(params=["embedded", pytest.param("redis", marks=pytest.mark.redis)])
def start(request, start):
    """Every test of a guard runs on both stores."""
    store = {"store": request.getfixturevalue("redis_store")} if request.param == "redis" else {}
    return lambda *tools, **files: start(*tools, **{**store, **files})
