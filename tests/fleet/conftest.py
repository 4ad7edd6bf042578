import pytest


@pytest.fixture
def fleet(start, redis_store):
    """Starts replicas of one deployment, each with a folder of its own."""

    async def fleet(*tools, count=3, **files):
        return [await start(*tools, **{"store": redis_store, **files}) for _ in range(count)]

    return fleet
