import compileall
import gc
import os
import sys
import time
from importlib.util import find_spec

import pytest

from tests.support.authorization_server import authorization_server, authorization_server_process
from tests.support.clock import ManualClock
from tests.support.gateway import Running, write_deployment
from tests.support.http_service import http_service
from tests.support.internals import Internals
from tests.support.postgres_server import PostgresServer
from tests.support.redis_servers import RedisServer
from tests.support.timers import Timers, hurry_uvicorn


def pytest_configure(config):
    gc.set_threshold(20_000)  # As in a gateway's own process.
    # Under PYTHONDONTWRITEBYTECODE, each process that a test starts would spend seconds compiling the same source.
    if not hasattr(config, "workerinput"):
        for source in "callgate", "gateway", "tool_registry", "benchmarks", "tests/support":
            compileall.compile_dir(config.rootpath / source, quiet=2)
    config.addinivalue_line("markers", "redis: the same test again, on Redis")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk every module and every test.


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(scope="session", autouse=True)
def quick_libraries():
    with pytest.MonkeyPatch.context() as monkeypatch:
        hurry_uvicorn(monkeypatch)
        if not find_spec("sniffio"):  # httpcore would search the whole path for it, several times for each request.
            monkeypatch.setitem(sys.modules, "sniffio", None)
        yield


@pytest.fixture
def tmp_path(tmp_path):
    """Without the link that pytest adds for each test. A gateway that starts follows every link above its files."""
    with os.scandir(tmp_path.parent) as entries:
        for link in [entry for entry in entries if entry.is_symlink()]:
            os.unlink(link)
    return tmp_path


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
async def timers(monkeypatch):
    return Timers(monkeypatch)


@pytest.fixture
def internals(monkeypatch):
    return Internals(monkeypatch)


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


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_store(redis_server):
    """A `store` setting with keys of its own."""
    return {"url": redis_server.url, "prefix": os.urandom(4).hex()}


@pytest.fixture
def own_redis(tmp_path):
    """For a test that stops or reconfigures it."""
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def issuer_url():
    with authorization_server_process() as url:
        yield url


@pytest.fixture
async def issuer(issuer_url, clock, patient):
    """A real authorization server. It keeps real time, so the test's clock is set to that."""
    clock.time = time.time()
    async with authorization_server(issuer_url) as server:
        yield server


@pytest.fixture
def patient(monkeypatch):
    """So that a slow machine is never taken for an issuer or a server that does not answer."""
    monkeypatch.setattr("callgate_gateway.pipeline.snapshot_manager.FIRST_LISTING_SECONDS", 35)
    monkeypatch.setattr("callgate_gateway.pipeline.user_listings.FIRST_LISTING_SECONDS", 35)
    monkeypatch.setattr("callgate_gateway.upstreams.credentials.oauth.WAIT_SECONDS", 35)
    for module in ("upstream", "session"):
        monkeypatch.setattr(f"callgate_gateway.upstreams.mcp.{module}.SIDE_LIST_SECONDS", 35)
