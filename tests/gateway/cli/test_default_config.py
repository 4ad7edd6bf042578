from tests.support.gateway import KEYS, write_deployment


async def test_callgate_yml_is_found_by_commands_that_read_files_the_log_or_a_gateway(callgate, start, monkeypatch):
    gateway = await start()
    await gateway.call("missing")
    write_deployment(gateway.folder, listen=gateway.url.removeprefix("http://")).rename(gateway.folder / "callgate.yml")
    monkeypatch.chdir(gateway.folder)
    monkeypatch.setenv("CALLGATE_KEY", KEYS["admin"])
    assert (await callgate("check")).status == 0
    assert "missing" in (await callgate("audit", "list")).out
    assert (await callgate("approvals", "list")).status == 0


async def test_with_both_spellings_neither_is_guessed(callgate, tmp_path):
    (tmp_path / "callgate.yml").write_bytes(write_deployment(tmp_path).read_bytes())
    assert (await callgate("check")).failed_with("both callgate.yaml and callgate.yml")
    assert (await callgate("check", "-c", "callgate.yml")).status == 0


async def test_init_does_not_write_beside_a_callgate_yml(callgate, tmp_path):
    (tmp_path / "callgate.yml").write_text("{}")
    assert (await callgate("init")).failed_with("callgate.yml already exists")
