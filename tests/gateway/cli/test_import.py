import json
import re
import stat
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

from callgate_gateway.cli.client_settings import CLIENTS
from callgate_gateway.config.deployment import load_deployment
from tests.support.commands import process
from tests.support.needs import program

TOKEN = "ghp_Zx81kQ0vLm3Tn7Yb2Wc9Rd4Fh6Js5Pa0Ue1G"
AWKWARD = [
    'it\'s "so"',
    "one\ntwo\r\n",
    " # no comment ",
    "pa$$word $HOME ${HOME} $${x}",
    "C:\\new\\",
    "é🍜\u2028",
    "%PATH%",
    "no",
    "010",
]


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def servers(**entries):
    return {"mcpServers": entries}


def upstreams(config="gate/callgate.yaml", **environ):
    deployment = load_deployment(Path(config), environ)
    assert deployment.problems == []
    return deployment.settings.upstreams


def contents(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.fixture
def init(callgate):
    async def run(name, content):
        before = write(name, content).read_bytes()
        ran = await callgate("init", "gate", "--from", name, "--json")
        assert ran.status == 0, ran.err
        assert Path(name).read_bytes() == before
        return ran.json

    return run


async def test_init_prints_keys_and_next_steps_and_writes_no_demo(callgate):
    write(".mcp.json", servers(notes={"command": "notes"}, memory={"command": "npx", "args": ["@x/server-memory"]}))
    out = (await callgate("init", "--from", ".mcp.json")).out
    assert "callgate serve" in out and "callgate connect claude-code" in out
    deployment = load_deployment(Path("callgate.yaml"), {})
    agent, operator = (deployment.keyring.holder(word) for word in out.split() if word.startswith("cg_"))
    assert (agent.name, operator.role, deployment.definitions) == ("assistant", "admin", [])
    steered = [rule for rule in deployment.policy.rules if rule.when and rule.when.reads("call")]
    assert [(rule.decision, rule.upstreams) for rule in steered] == [("require_approval", None)]
    assert {name: each.session for name, each in upstreams("callgate.yaml").items()} == {
        "notes": "agent",
        "memory": "shared",
    }
    assert (await callgate("init", "--from", ".mcp.json")).failed_with("`callgate import` adds")


@pytest.mark.parametrize(
    ("entry", "secret"),
    [
        ({"command": "x", "env": {"API_TOKEN": TOKEN}}, TOKEN),
        ({"command": "x", "env": {"DSN": "postgres://me:hunter2pw@${HOST:-db}/app"}}, "hunter2pw"),
        ({"command": "x", "env": {"API_KEY": "${THE_KEY:-fallback-pw}"}}, "fallback-pw"),
        ({"command": "x", "args": ["postgresql://me:hunter2pw@db/app"]}, "hunter2pw"),
        ({"command": "x", "args": ["--api-key", "swordfish"]}, "swordfish"),
        ({"command": "x", "args": ["--api-key", "${K:-swordfish}"]}, "swordfish"),
        ({"command": "x", "args": ["--password=swordfish"]}, "swordfish"),
        ({"command": "x", "args": ["--config", '{"apiKey": "swordfish"}']}, "swordfish"),
        ({"command": "x", "args": ["Server=db;User Id=sa;Password=swordfish;"]}, "swordfish"),
        ({"command": "x", "args": [TOKEN]}, TOKEN),
        ({"command": "docker", "args": ["run", "-e", "DB_PASS=swordfish", "image"]}, "swordfish"),
        ({"command": "mcp-remote", "args": ["--header", "Authorization: Bearer swordfish"]}, "swordfish"),
        ({"url": "https://a.example/mcp", "headers": {"Authorization": f"Bearer {TOKEN}"}}, TOKEN),
        ({"url": "https://a.example/mcp?api_key=swordfish"}, "swordfish"),
        ({"url": "https://me:swordfish@a.example/mcp"}, "swordfish"),
        ({"url": "https://a.example/s/Zx81kQ0vLm3Tn7Yb2Wc9/mcp"}, "Zx81kQ0vLm3Tn7Yb2Wc9"),
    ],
)
async def test_a_secret_is_only_in_the_environment_file_and_is_scrubbed(init, entry, secret):
    report = await init(".mcp.json", servers(one=entry))
    assert [path.name for path, content in contents("gate").items() if content and secret.encode() in content] == [
        "callgate.env"
    ]
    assert secret not in str(report)
    deployment = load_deployment(Path("gate/callgate.yaml"), {})
    assert deployment.problems == [] and secret in str(deployment.written)
    assert secret not in deployment.secrets.for_reply("one", failed=False).text(f"it is {secret}.")


async def test_the_environment_file_is_private_and_ignored_by_git(init):
    write("gate/.gitignore", "mine")
    await init("a.json", servers(one={"command": "x", "env": {"A": TOKEN}}))
    assert stat.S_IMODE(Path("gate/callgate.env").stat().st_mode) == 0o600
    subprocess.run([program("git"), "init", "-q"], check=True)
    names = ["gate/callgate.env", "gate/mine", "gate/.callgate/state.db"]
    ignored = subprocess.run(
        [program("git"), "check-ignore", *names, "gate/callgate.yaml"], capture_output=True, text=True
    )
    assert ignored.stdout.split() == names


async def test_claude_desktop_values_arrive_exactly(init):
    env = {f"V{index}": value for index, value in enumerate([*AWKWARD, "", " "])}
    args = [*AWKWARD, "$HOME", "", "1e3", "null", "a: b", "a,b", "{{x}}"]
    await init("claude_desktop_config.json", servers(one={"command": "/My Apps/x", "args": args, "env": env}))
    mcp = upstreams(HOME="/elsewhere")["one"].mcp
    assert (mcp.command, mcp.env) == (("/My Apps/x", *args), env)


async def test_claude_code_variables_and_relative_paths_keep_their_meaning(init, tmp_path):
    entry = {"command": "./run", "args": ["${MODE:-fast}", "$${UNIT}", "$1"], "env": {"API_KEY": "${KEY:-s3cret}"}}
    report = await init("app/.mcp.json", servers(one=entry))
    assert report["unset"] == ["UNIT"]
    mcp = upstreams(UNIT="5")["one"].mcp
    assert (mcp.command, mcp.env, mcp.cwd) == (
        ("./run", "fast", "$5", "$1"),
        {"API_KEY": "s3cret"},
        str(tmp_path / "app"),
    )
    mcp = upstreams(UNIT="5", MODE="slow", KEY="other")["one"].mcp
    assert (mcp.command[1], mcp.env) == ("slow", {"API_KEY": "other"})


async def test_one_servers_secret_default_is_not_given_to_another(init):
    entries = {name: {"command": name, "env": {"TOKEN": f"${{TOKEN:-secret-{name}}}"}} for name in "ab"}
    await init(".mcp.json", servers(**entries))
    assert [each.mcp.env["TOKEN"] for each in upstreams().values()] == ["secret-a", "secret-b"]


async def test_claude_codes_projects_each_bring_their_servers(init, home, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    projects = {
        str(tmp_path / "a"): {
            **servers(db={"command": "db"}, off={"command": "x"}),
            "disabledMcpServers": ["off", "web"],
        },
        str(tmp_path / "b"): servers(db={"command": "db"}),
        str(tmp_path / "gone"): servers(old={"command": "x"}),
    }
    report = await init(
        home / ".claude.json", {**servers(time={"command": "t"}, web={"command": "w"}), "projects": projects}
    )
    assert {name: each.mcp.cwd for name, each in upstreams().items()} == {
        "time": None,
        "db": str(tmp_path / "a"),
        "db-2": str(tmp_path / "b"),
    }
    assert [line.split('"')[1] for line in report["skipped"]] == ["web", "off", "old"]


async def test_what_claude_codes_other_files_switch_off_stays_off(init):
    denied = {"disabledMcpjsonServers": ["a"], "permissions": {"deny": ["mcp__b", "mcp__c__drop", "Bash(rm:*)"]}}
    write(".claude/settings.local.json", denied)
    await init(".mcp.json", servers(**{name: {"command": name} for name in "abc"}))
    assert {name: each.exclude_tools for name, each in upstreams().items()} == {"c": ("drop",)}


VS_CODE = """{
  // The team's servers
  "inputs": [{"id": "api-key", "type": "promptString", "password": true}, {"id": "zone", "default": "eu"},],
  "servers": {
    "local": {"command": "node", "args": ["${workspaceFolder}${/}s.js", "${input:zone}", "${SHELLS_OWN}"], /* ok */
              "envFile": "${workspaceFolder}/.env", "env": {"B": "${env:MINE}", "N": 3, "C": null},
              "dev": {"watch": "*"}},
    "remote": {"type": "sse", "url": "https://a.example//sse", "headers": {"X-Key": "${input:api-key}"}},
    "picked": {"command": "${command:python.interpreterPath}"},
  },
}"""


@pytest.mark.parametrize(("name", "text"), [("mcp.json", VS_CODE), ("settings.json", f'{{"mcp": {VS_CODE}}}')])
async def test_vs_code(init, tmp_path, name, text):
    write("app/.env", "A='from file'\nB=overridden\nC=removed\n")
    report = await init(f"app/.vscode/{name}", text)
    assert report["unset"] == ["MINE", "MCP_INPUT_API_KEY"] and "local: not carried over: dev" in report["notes"]
    assert "${command:python.interpreterPath}" in report["skipped"][0]
    local, remote = upstreams(MINE="mine", MCP_INPUT_API_KEY="typed").values()
    assert local.mcp.command == ("node", f"{tmp_path}/app/s.js", "eu", "${SHELLS_OWN}")
    assert local.mcp.env == {"A": "from file", "B": "mine", "N": "3"}
    assert (remote.mcp.url, remote.headers) == ("https://a.example//sse", {"X-Key": "typed"})


async def test_cursor(init, home):
    await init(
        home / ".cursor/mcp.json",
        servers(one={"command": "npx -y 'a b'", "args": ["${userHome}/x"]}, off={"command": "x", "disabled": True}),
    )
    assert [each.mcp.command for each in upstreams().values()] == [("npx", "-y", "a b", f"{home}/x")]


async def test_gemini(init, home, tmp_path):
    write(home / ".gemini/mcp-server-enablement.json", {"paused": {"enabled": False}})
    local = {"command": "x", "cwd": "./sub", "env": {"K": "$MY_KEY", "P": "pa$$word"}, "timeout": 90500, "trust": True}
    remote = {"httpUrl": "https://a.example/mcp", "includeTools": ["a", "b(x)"], "excludeTools": ["a"]}
    entries = servers(local=local, remote=remote, old={"url": "https://a.example/sse"}, Paused=local, banned=local)
    report = await init("app/.gemini/settings.json", {**entries, "mcp": {"excluded": ["banned"]}})
    local, remote, old = upstreams(MY_KEY="k").values()
    assert (local.mcp.cwd, local.mcp.env, local.timeout) == (f"{tmp_path}/app/sub", {"K": "k", "P": "pa$$word"}, 90.5)
    assert (remote.include_tools, remote.exclude_tools, old.mcp.url) == (("a", "b"), ("a",), "https://a.example/sse")
    assert report["notes"] == ["local: not carried over: trust"]


CODEX = """
model = "any"
[mcp_servers.local]
command = "x"
args = ["${KEPT}"]
env_vars = ["PASSED"]
startup_timeout_sec = 20
tool_timeout_sec = 45.5
enabled_tools = []
[mcp_servers.remote]
url = "https://a.example/mcp"
bearer_token_env_var = "FIGMA"
http_headers = { X-Region = "us" }
env_http_headers = { X-Team = "TEAM" }
disabled_tools = ["drop"]
scopes = ["read"]
[mcp_servers.off]
command = "x"
enabled = false
"""


async def test_codex(init, home):
    report = await init(home / ".codex/config.toml", CODEX)
    local, remote = upstreams(PASSED="p", FIGMA="f", TEAM="t").values()
    assert (local.mcp.command, local.mcp.env, local.include_tools) == (("x", "${KEPT}"), {"PASSED": "p"}, ())
    assert (local.mcp.startup_timeout, local.timeout, remote.exclude_tools) == (20, 45.5, ("drop",))
    assert remote.headers == {"Authorization": "Bearer f", "X-Region": "us", "X-Team": "t"}
    assert report["notes"] == ["remote: not carried over: scopes"]


async def test_names_become_valid_and_unique(init):
    names = ["My Server", "my.server", "Café", "天气", "地图", "1password", "x" * 99, "no"]
    await init("a.json", servers(**{name: {"command": "x", "args": [name]} for name in names}))
    assert list(upstreams()) == [
        "my-server",
        "my-server-2",
        "cafe",
        "server",
        "server-2",
        "mcp-1password",
        "x" * 32,
        "no",
    ]


async def test_callgate_itself_and_faulty_entries_are_named_and_left_out(init, callgate):
    entries = servers(
        bridge={"command": "/opt/bin/callgate", "args": ["stdio"]},
        keyed={"url": "https://gate.example/mcp", "headers": {"Authorization": "Bearer ${CALLGATE_KEY}"}},
        socket={"type": "ws", "url": "wss://a.example"},
        typo={"command": "x", "args": "-y"},
        nowhere={"url": "a.example"},
        unsure={"command": "x", "disabled": "yes"},
        neighbour={"url": "http://localhost:8080/mcp"},
    )
    report = await init("a.json", entries)
    assert {line.split('"')[1] for line in report["skipped"]} == entries["mcpServers"].keys() - {"neighbour"}
    assert load_deployment(Path("gate/callgate.yaml")).settings.listen == "127.0.0.1:8081"
    write("b.json", servers(front={"url": "http://localhost:8081/mcp"}))
    assert "Callgate itself" in (await callgate("import", "b.json", "-c", "gate/callgate.yaml")).out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", '{"mcpServers":\r\n{"a": {"command": "é"}}}'), ("a.toml", '[mcp_servers.a]\r\ncommand = "é"')],
)
async def test_files_as_windows_saves_them(callgate, name, text, encoding):
    Path(name).write_bytes(text.encode(encoding))
    await callgate("init", "gate", "--from", name)
    assert upstreams()["a"].mcp.command == ("é",)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"mcpServers": {"a": {"command": "C:\\data"}}}', "escape at line 2"),
        ('// note\n{"mcpServers": {"a": {"command": "x" "args": []}}}', 'after "mcpServers", "a", "command"'),
        ("[" * 100_000, "cannot be parsed"),
        ("[]", "should hold an object"),
        ("", "has no MCP servers"),
        ('{"mcpServers": ["a"]}', '"mcpServers" should be an object'),
        ('{"mcpServers": {"a": {}}}', "no command or url"),
        ('{"mcpServers": {"a": {"command": "\\ud83c"}}}', "nothing was written"),
    ],
    ids=range(8),
)
async def test_a_file_that_cannot_be_used_gets_its_cause_and_nothing_is_written(callgate, text, cause):
    write("a.json", text)
    assert (await callgate("init", "gate", "--from", "a.json")).failed_with(cause)
    assert not Path("gate").exists()


HOLDERS = "agents: {me: {key: k1}}\noperators: {boss: {key: k2, role: approver}}\n"


@pytest.mark.parametrize(
    "text",
    [
        HOLDERS + "upstreams:   # ours\n    crm:\n        url: http://crm  # why\n\n# Next\nlisten: 9000\n",
        "\ufeff" + (HOLDERS + "upstreams:\n  crm: {url: 'http://crm'}\n  # old: {}").replace("\n", "\r\n"),
        "upstreams:\n  crm:\n    url: >-\n      http://crm\n" + HOLDERS,
        "upstreams: {crm: {url: 'http://crm'}}  # ours\n" + HOLDERS,
        "upstreams:  # none yet\n" + HOLDERS,
        "---\n" + HOLDERS + "...\n",
        "# Nothing yet",
        '{"listen": 9000}',
    ],
)
async def test_import_only_inserts_and_is_safe_to_run_twice(callgate, text):
    write("callgate.yaml", text)
    write("a.json", servers(new={"command": "x", "env": {"TOKEN": TOKEN}}))
    assert (await callgate("import", "a.json")).status == 0
    assert upstreams("callgate.yaml")["new"].mcp.env == {"TOKEN": TOKEN}
    edited = Path("callgate.yaml").read_bytes().decode()
    remaining = iter(edited)
    assert all(character in remaining for character in text)
    assert edited.count("\r\n") in (0, edited.count("\n"))
    settings = load_deployment(Path("callgate.yaml")).settings
    assert len(settings.agents) == len(settings.operators) == 1
    before = contents()
    assert (await callgate("import", "a.json", "--json")).json["present"] == {"new": "new"}
    assert contents() == before


async def test_a_clash_gets_names_of_its_own(callgate):
    await callgate("init")
    first, second = ({"command": "x", "env": {"TOKEN": secret}} for secret in ("first-secret", "second-secret"))
    for entries in (servers(sales=first), servers(sales=first, Sales=second)) * 2:
        write("a.json", entries)
        assert (await callgate("import", "a.json")).status == 0
    found = {name: each.mcp and each.mcp.env["TOKEN"] for name, each in upstreams("callgate.yaml").items()}
    assert found == {"sales": None, "sales-2": "first-secret", "sales-3": "second-secret"}


async def test_a_changed_secret_is_named_and_adds_no_second_server(init, callgate):
    await init("a.json", servers(one={"command": "x", "env": {"ZONE": "eu", "TOKEN": "old-secret"}}))
    before = contents("gate")
    write("a.json", servers(one={"command": "x", "env": {"ZONE": "eu", "TOKEN": "new-secret"}}))
    report = (await callgate("import", "a.json", "-c", "gate/callgate.yaml", "--json")).json
    assert "another value for MCP_ONE_TOKEN." in report["notes"][0] and "-secret" not in str(report)
    assert contents("gate") == before
    write("a.json", servers(one={"command": "y", "env": {"ZONE": "eu", "TOKEN": "new-secret"}}))
    assert (await callgate("import", "a.json", "-c", "gate/callgate.yaml", "--json")).json["added"] == {"one-2": "one"}


async def test_arguments_that_may_be_passwords_leave_the_settings_and_ordinary_ones_stay(init):
    private = ["hunter2", "Tr0ub&dor.x", "-pSummer24", "root:fish@tcp(db)/app", "scott/tiger@db", "--env=LOGIN=fish"]
    private += ["-eLOGIN=fish", "LOGIN=fish", "LOGIN=fish exec x", '{"notion": "fish"}', "--header=X-Who:fish"]
    plain = ["-y", "@upstash/context7-mcp@1.0.2", "mcp-server-git==1.2", "python3", "s3_server.py", "8080", "/srv/a1"]
    await init("a.json", servers(one={"command": "server2", "args": [*plain, *private]}))
    text = Path("gate/callgate.yaml").read_text()
    assert [word for word in (*plain, *private) if word in text] == plain and "fish" not in text
    assert upstreams()["one"].mcp.command == ("server2", *plain, *private)


async def test_a_word_after_a_short_flag_is_private_and_a_command_line_may_start_with_a_path(init):
    await init("a.json", servers(one={"command": "/bin/sh run -p fish -k chips -p 8080"}))
    assert re.findall("fish|chips|-p.{3,4}8080", Path("gate/callgate.yaml").read_text()) == ['-p", "8080']
    assert upstreams()["one"].mcp.command == ("/bin/sh", "run", "-p", "fish", "-k", "chips", "-p", "8080")


async def test_a_projects_folder_does_not_depend_on_where_the_import_ran(init, tmp_path):
    Path("here").mkdir()
    await init("here/../app/.mcp.json", servers(one={"command": "x"}))
    assert upstreams()["one"].mcp.cwd == str(tmp_path / "app")


async def test_what_codex_passes_on_only_if_it_is_set_is_otherwise_left_out(init, callgate):
    await init("config.toml", CODEX)
    local, remote = upstreams(FIGMA="f").values()
    assert (local.mcp.env, list(remote.headers)) == ({}, ["X-Region", "Authorization"])
    assert (await callgate("import", "config.toml", "-c", "gate/callgate.yaml", "--json")).json["added"] == {}
    write("other.yaml", "agents: {me: {key: k1}}\nlisten: ${PORT?}\n")
    assert "write ${NAME}" in load_deployment(Path("other.yaml"), {}).problems[0].message


@pytest.mark.parametrize(
    ("name", "text"), [("policies", "a file"), ("callgate.env", 'A="open'), ("callgate.yaml", "a: [")]
)
async def test_an_import_that_fails_changes_nothing(callgate, name, text):
    write("callgate.yaml", "upstreams: {}\n")
    write("a.json", servers(new={"command": "x", "env": {"TOKEN": TOKEN}}))
    write(name, text)
    before = contents()
    assert (await callgate("import", "a.json")).failed_with(name)
    assert contents() == before


async def test_a_real_server_has_its_own_names_and_none_of_its_excluded_tools(init, callgate):
    entry = {"command": program("mcp-server-git"), "includeTools": ["git_log", "git_add"], "excludeTools": ["git_add"]}
    await init("settings.json", servers(Git=entry))
    listed = (await callgate("tools", "list", "--agent", "assistant", "-c", "gate/callgate.yaml")).out
    assert re.findall(r"(?m)^git\w+", listed) == ["git_log"]


def test_keys_are_printed_in_a_locale_that_lacks_a_servers_name(tmp_path):
    source = write(tmp_path / "a.json", servers(天气={"command": "x"}))
    with process("init", tmp_path / "gate", "--from", source, env={"PYTHONIOENCODING": "ascii"}) as started:
        assert started.communicate()[0].count("cg_") == 2


@pytest.mark.parametrize("client", CLIENTS)
async def test_what_connect_prints_is_not_imported(init, callgate, client):
    await init("a.json", servers(one={"command": "x"}))
    write("b", (await callgate("connect", client, "-c", "gate/callgate.yaml")).out.replace('"callgate":', '"renamed":'))
    report = (await callgate("import", "b", "-c", "gate/callgate.yaml", "--json")).json
    assert report["added"] == {} and "Callgate itself" in report["skipped"][0]


async def test_version(callgate):
    assert (await callgate("--version")).out == f"callgate {version('callgate')}\n"
