import pytest

from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.config.settings import read_setting
from tests.support.gateway import tool


@pytest.fixture
def config(tmp_path):
    (tmp_path / "callgate.yaml").write_text('state_dir: "${WHERE}"')
    return tmp_path / "callgate.yaml"


@pytest.mark.parametrize(("environ", "expected"), [({}, "file"), ({"WHERE": " "}, "file"), ({"WHERE": "own"}, "own")])
def test_the_process_wins_over_the_file_unless_it_is_blank(config, environ, expected):
    config.with_suffix(".env").write_bytes("\ufeffexport WHERE=file # why\r\n".encode())
    assert load_deployment(config, environ).settings.state_dir == expected


def test_a_command_that_reads_one_setting_sees_the_file(config):
    config.with_suffix(".env").write_text("WHERE=file")
    assert read_setting(config, "state_dir", []).state_dir == "file"


def test_a_faulty_line_is_placed_and_not_quoted(config):
    config.with_suffix(".env").write_text("WHERE=here\n\nsome secret\n")
    assert list(map(str, load_deployment(config, {}).problems)) == [
        'callgate.env:3: error: should be NAME=value or NAME="value"'
    ]


async def test_a_changed_secret_is_used_after_a_reload(start, api):
    gateway = await start(tool("ping"))
    env_file = gateway.config.with_suffix(".env")
    env_file.write_text("TOKEN=first")
    assert await gateway.reload(upstreams={"api": {"url": api.url, "headers": {"X-Token": "${TOKEN}"}}}) == ""
    await gateway.call("ping")
    env_file.write_text("TOKEN=second")
    assert await gateway.reload() == ""
    await gateway.call("ping")
    assert [each.headers["X-Token"] for each in api.received] == ["first", "second"]
    assert env_file in load_deployment(gateway.config).watched
