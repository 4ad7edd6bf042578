import pytest


@pytest.fixture(params=["embedded", "redis"])
def start(request, start):
    """Every test of a guard runs on both stores."""
    store = {"store": request.getfixturevalue("redis_store")} if request.param == "redis" else {}
    return lambda *tools, **files: start(*tools, **{**store, **files})
