"""State stays where it was opened, and a start that would forget it is refused."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager

import pytest

from callgate_gateway.core.errors import CannotStart
from tests.support.commands import process, read_until
from tests.support.gateway import Running, tool, write_deployment
from tests.support.server_process import server_process


@pytest.fixture
def write(api):
    return lambda folder, **settings: write_deployment(
        folder, tools=[tool("pay", "POST", effect="irreversible")], upstreams={"api": {"url": api.url}}, **settings
    )


@pytest.fixture
def serving(clock):
    @asynccontextmanager
    async def serving(config):
        gateway = await Running(config, clock).start()
        try:
            yield gateway
        finally:
            await gateway.stop()

    return serving


@pytest.fixture
def pay(serving):
    """Starts a gateway, pays under one key, and stops it."""

    async def pay(config):
        async with serving(config) as gateway:
            assert await gateway.outcome("pay", key="once") == "success"

    return pay


@pytest.fixture
def release(tmp_path, write):
    def release(name, **settings):
        if not (tmp_path / name).exists():
            write(tmp_path / name, **settings)
        (tmp_path / "next").symlink_to(name)
        os.replace(tmp_path / "next", tmp_path / "current")
        return tmp_path / "current/callgate.yaml"

    return release


async def test_a_link_that_moves_under_a_gateway_leaves_its_state_in_use(release, serving, callgate, caplog):
    async with serving(config := release("releases/1")) as gateway:
        await gateway.call("pay", {"n": 1})
        release("releases/2", concurrency=99)
        await gateway.reload()
        assert await gateway.outcome("pay", {"n": 2}) == "success"
        assert len((await gateway.admin("GET", "/calls")).json()["calls"]) == 2
        assert (await callgate("audit", "export", "-c", config)).out.count('"pay"') == 2
    assert "set state_dir" in caplog.text


@pytest.mark.parametrize("later", ["releases/2", "elsewhere/deep/2"])
async def test_a_start_in_a_new_release_is_refused_until_the_state_is_moved(tmp_path, release, pay, api, later):
    await pay(release("releases/1"))
    config = release(later)
    with pytest.raises(CannotStart, match=r"releases/1/\.callgate.*state_dir.*--leave-state"):
        await pay(config)
    (tmp_path / "releases/1/.callgate").rename(tmp_path / later / ".callgate")
    await pay(config)
    assert len(api.received) == 1


async def test_state_that_left_no_trace_beside_the_link_is_found(tmp_path, write, release, pay):
    await pay(write(tmp_path / "releases/1"))
    with pytest.raises(CannotStart, match="releases/1"):
        await pay(release("releases/2"))


async def test_a_release_that_was_deleted_with_its_state_is_missed(tmp_path, release, pay):
    await pay(release("releases/1"))
    shutil.rmtree(tmp_path / "releases/1")
    with pytest.raises(CannotStart, match="releases/1"):
        await pay(release("releases/2"))


async def test_a_stale_copy_does_not_pass_for_the_state(tmp_path, release, pay):
    await pay(config := release("releases/1"))
    shutil.copytree(tmp_path / "releases/1", tmp_path / "releases/2")
    await pay(config)
    with pytest.raises(CannotStart, match="releases/1"):
        await pay(release("releases/2"))


async def test_a_link_that_the_shell_went_through_counts(tmp_path, release, pay, monkeypatch):
    await pay(release("releases/1"))
    release("releases/2")
    monkeypatch.chdir(tmp_path / "current")
    monkeypatch.setenv("PWD", str(tmp_path / "current"))
    with pytest.raises(CannotStart, match="releases/1"):
        await pay(tmp_path / "releases/2/callgate.yaml")


async def test_state_dir_carries_state_across_releases(tmp_path, release, pay, api, callgate):
    for name in ("releases/1", "releases/2"):
        await pay(config := release(name, state_dir="../../var/state"))
        assert not (tmp_path / name / ".callgate").exists()
    assert len(api.received) == 1
    assert (tmp_path / "var/state").stat().st_mode & 0o777 == 0o700
    for options in ([], ["--local"]):
        assert (await callgate("audit", "export", "-c", config, *options)).out.count('"pay"') == 2


async def test_the_variable_overrides_the_setting_and_is_missed(tmp_path, write, pay, monkeypatch, callgate):
    config = write(tmp_path / "gate", state_dir="unused")
    monkeypatch.setenv("CALLGATE_STATE_DIR", str(tmp_path / "state"))
    await pay(config)
    assert (tmp_path / "state/state.db").exists() and not (tmp_path / "gate/unused").exists()
    assert '"pay"' in (await callgate("audit", "export", "-c", config)).out
    monkeypatch.delenv("CALLGATE_STATE_DIR")
    with pytest.raises(CannotStart, match="--leave-state"):
        await pay(config)


@pytest.mark.parametrize(("before", "after"), [(".callgate", "new"), ("old", "new"), ("old", ".callgate")])
async def test_a_changed_state_dir_needs_a_restart_and_the_state(tmp_path, write, serving, pay, api, before, after):
    async with serving(write(tmp_path, state_dir=before)) as gateway:
        await gateway.call("pay", key="once")
        config = write(tmp_path, state_dir=after)
        await gateway.reload()
        assert "state_dir needs a restart" in (await gateway.admin("GET", "/status")).json()["rejected_edit"][0]
    with pytest.raises(CannotStart, match=re.escape(str(tmp_path / before))):
        await pay(config)
    shutil.copytree(tmp_path / before, tmp_path / after)
    await pay(config)
    assert len(api.received) == 1


@pytest.mark.parametrize(("before", "after"), [(None, "a"), ("a", None), ("a", "b")])
async def test_a_change_of_store_is_refused(tmp_path, write, pay, redis_store, before, after):
    def store(name):
        return name and {**redis_store, "prefix": redis_store["prefix"] + name}

    await pay(write(tmp_path, store=store(before)))
    with pytest.raises(CannotStart, match=r"`store`.*--leave-state"):
        await pay(write(tmp_path, store=store(after)))


async def test_replicas_of_one_folder_may_each_have_their_own_log(tmp_path, write, pay, redis_store, monkeypatch, api):
    config = write(tmp_path, store=redis_store)
    for replica in "aba":
        monkeypatch.setenv("CALLGATE_STATE_DIR", replica)
        await pay(config)
    assert len(api.received) == 1


async def test_leaving_state_on_purpose_is_said_once(tmp_path, write, pay, api, redis_store):
    await pay(write(tmp_path))
    config = write(tmp_path, state_dir="new", store=redis_store)
    async with server_process(config, "--leave-state") as server:
        assert await server.outcome("pay", key="once") == "success"
        assert ".callgate" in server.output
    assert len(api.received) == 2
    await pay(config)


async def test_a_worker_that_is_replaced_opens_the_same_state(tmp_path, release, redis_store):
    config = release("releases/1", store=redis_store, telemetry={"log_format": "json"})

    def replace_a_worker():
        with process("serve", "-c", config, "--workers", 2, stdout=subprocess.DEVNULL) as server:
            first = read_until(server.stderr, "Serving on").splitlines()[-1]
            release("releases/2", store=redis_store)
            os.kill(int(re.search(r'"pid": ?(\d+)', first)[1]), signal.SIGKILL)
            for _ in range(2):
                read_until(server.stderr, "Serving on")
            server.terminate()
            server.wait()

    await asyncio.to_thread(replace_a_worker)
    assert not (tmp_path / "releases/2/.callgate").exists()


async def test_another_redis_is_refused_unless_it_holds_the_same_data(tmp_path, write, pay, redis_store, own_redis):
    folder = tmp_path / "gate"
    await pay(write(folder, store=redis_store))
    await pay(write(folder, store={**redis_store, "url": redis_store["url"].replace("127.0.0.1", "localhost")}))
    config = write(folder, store={**redis_store, "url": own_redis.url})
    for _ in range(2):
        with pytest.raises(CannotStart, match=r"Redis.*--leave-state"):
            await pay(config)
    async with server_process(config, "--leave-state"):
        pass
    await pay(config)


async def test_a_working_directory_does_not_hide_the_link_current(tmp_path, release, pay):
    await pay(release("releases/1").resolve())
    with pytest.raises(CannotStart, match="releases/1"):
        await pay(release("releases/2").resolve())


async def test_nor_any_link_that_an_earlier_start_went_through(tmp_path, write, pay):
    for name in "12":
        write(tmp_path / "releases" / name / "conf")
    (tmp_path / "live").symlink_to("releases/1")
    await pay(tmp_path / "live/conf/callgate.yaml")
    (tmp_path / "live").unlink()
    (tmp_path / "live").symlink_to("releases/2")
    with pytest.raises(CannotStart, match="releases/1"):
        await pay(tmp_path / "releases/2/conf/callgate.yaml")
