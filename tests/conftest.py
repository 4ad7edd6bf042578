import pytest

from tests.support.clock import ManualClock
from tests.support.gateway import Running, write_deployment
from tests.support.http_service import http_service


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
async def api():
    async with http_service() as service:
        yield service


@pytest.fixture
async def start(tmp_path, api, clock):
    """Starts a gateway, with `api` as the upstream of that name. Takes what `write_deployment` does."""
    started = []

    async def start(*tools, upstreams=None, clock=clock, **files):
        upstreams = {"api": {"url": api.url}, **(upstreams or {})}
        config = write_deployment(tmp_path / f"deployment{len(started)}", tools=tools, upstreams=upstreams, **files)
        started.append(Running(config, clock))
        return await started[-1].start()

    yield start
    api.release()
    for running in reversed(started):
        await running.stop()
