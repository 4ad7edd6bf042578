from textwrap import dedent

import pytest

from callgate_gateway.config.deployment import InvalidDeployment, load_deployment
from callgate_gateway.pipeline.snapshot_manager import inspect
from tests.support.gateway import Running

CONFIG = """\
agents:
  analyst: {key: "${KEY}", roles: [reader]}
upstreams:
  sales: {url: "http://127.0.0.1:1", retry: {attempts: 2}}
defaults: {retry: {backoff: 1s}, timeout: 2m}
"""
TOOL = """\
name: query
when_not_to_use: For Zoë.
upstream: sales
http: {method: GET, path: "/sales/{day}"}
input_schema:
  type: object
  properties:
    day: {type: string, format: date}
    flag: {enum: [no, on]}
examples: [{day: 2024-09-01, flag: no}]
"""
POLICY = """\
rules:
  - id: read
    decision: allow
    roles: [reader]
    tools: [query]
"""


@pytest.fixture
def load(tmp_path):
    async def load(config=CONFIG, tool=TOOL, policy=POLICY, encoding="utf-8", **more):
        files = {"callgate.yaml": config, "tools/a/t.yaml": tool, "policies/p.yaml": policy, **more}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(dedent(text).encode(encoding))
        return await inspect(load_deployment(tmp_path / "callgate.yaml", {"KEY": "k:#1"}))

    return load


async def test_sound_files_load_with_the_nearest_setting_winning(load):
    snapshot = await load(tool=TOOL + "retry: {statuses: [503]}\nloop: false\n")
    assert snapshot.problems == []
    query = snapshot.tools["query"]
    assert query.examples == ({"day": "2024-09-01", "flag": "no"},)
    retry = query.settings.retry
    assert (retry.attempts, retry.backoff, retry.statuses, query.settings.timeout) == (2, 1, {503}, 120)
    assert query.settings.loop is False
    assert snapshot.deployment.keyring.holder("k:#1").name == "analyst"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_files_load_as_people_save_and_type_them(load, encoding):
    tool = TOOL.replace("GET", "get").replace("input_schema", "parameters") + "effect: Read\nalternatives:\n"
    extra = {"tools/empty.yml": "# nothing yet\n", "tools/.#lock.yaml": "{", "tools/notes.txt": "{"}
    snapshot = await load(
        CONFIG.replace("\n", "\r\n"), "---\n" + tool, POLICY.replace("allow", "Allow"), encoding, **extra
    )
    assert snapshot.problems == []
    assert snapshot.tools["query"].when_not_to_use == "For Zoë."


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("config", "roles", "role", 'callgate.yaml:2: error: unknown key "role". Did you mean "roles"?'),
        ("config", "attempts", "atempts", 'callgate.yaml:4: error: unknown key "atempts". Did you mean "attempts"?'),
        ("config", "timeout: 2m", "loop: {repeat: 2}", 'callgate.yaml:5: error: unknown key "repeat". Did you mean'),
        ("config", "{KEY}", "{NOPE}", "callgate.yaml:2: error: the environment variable NOPE is not set"),
        ("config", "{KEY}", "{NOPE:-}", "callgate.yaml:2: error: key: cannot be empty"),
        ("config", "2m", "soon", 'callgate.yaml:5: error: timeout: "soon" is not a duration'),
        ("config", "http://", "", "callgate.yaml:4: error: url: should be a URL"),
        (
            "config",
            "upstreams:",
            '  twin: {key: "${KEY}"}\nupstreams:',
            "callgate.yaml:3: error: twin has the same key",
        ),
        ("config", "defaults:", "agents: {}\ndefaults:", 'callgate.yaml:5: error: the key "agents" is repeated'),
        ("config", "defaults:", "tools: tols\ndefaults:", "callgate.yaml:5: error: the folder tols cannot be read"),
        ("tool", "upstream: sales", "upstream: sale", 't.yaml:3: error: no upstream is named "sale". Did you mean'),
        ("tool", "type: string", "type: strng", "t.yaml:8: error: bad schema:"),
        ("tool", "type: string", '$ref: "http://127.0.0.1:1/s"', "error: bad schema:"),
        ("tool", "2024-09-01", "yesterday", "t.yaml:10: error: this example fails the schema at /day"),
        ("tool", "{day}", "{dy}", 't.yaml:4: error: {dy} is not in the schema. Did you mean "day"?'),
        ("tool", "examples:", "alternatives: [{tool: qery}]\nexamples:", "t.yaml:10: error: alternatives: no tool"),
        ("tool", "examples:", "effect: reed\nexamples:", 't.yaml:10: error: effect: "reed" is not one of read,'),
        ("tool", "when_not_to_use", "when_to_use", "t.yaml:1: warning: query has no when_not_to_use"),
        ("tool", "upstream: sales", "\tupstream: sales", "t.yaml:3: error: not valid YAML"),
        ("tool", "For Zoë.", "&a [*a]", "t.yaml:2: error: an alias is undefined or contains itself"),
        ("policy", "tools:", "tols:", 'p.yaml:5: error: unknown key "tols". Did you mean "tools"?'),
        ("policy", "    roles: [reader]\n", "", "p.yaml:2: error: an allow must say who"),
        ("policy", "[query]", "", "p.yaml:5: error: tools: is blank"),
        ("policy", "[query]", "query, other", "p.yaml:5: error: tools: several values go in brackets"),
        ("policy", "[query]", "[qery]", 'p.yaml:5: warning: read: "qery" matches no tool. Did you mean "query"?'),
        ("policy", "[query]", "[]", "p.yaml:2: warning: read matches no tool"),
        ("policy", "[query]", "[query]\n    when: arg.x == 1", "p.yaml:6: error: when: bad condition: undeclared"),
        ("policy", "[query]", "[query]\n    when: agent.role == 1", "p.yaml:6: error: when: bad condition: agent has"),
        ("policy", "[query]", "[query]\n    when: 1 + 1", "p.yaml:6: error: when: bad condition: it should be true"),
        ("policy", "[query]", "[query]\n    when: !has(args.x)", "p.yaml:6: error: text that starts with !"),
    ],
)
async def test_a_fault_is_reported_with_its_file_and_line(load, file, old, new, expected):
    files = {"config": CONFIG, "tool": TOOL, "policy": POLICY}
    files[file] = files[file].replace(old, new)
    assert expected in "\n".join(map(str, (await load(**files)).problems))


async def test_faults_in_every_file_are_reported_at_once_and_stop_the_start(load, tmp_path):
    await load(CONFIG + "lisen: x\n", TOOL.replace("type: string", "type: 7"), POLICY.replace("tools", "tols"))
    with pytest.raises(InvalidDeployment) as refusal:
        await Running(tmp_path / "callgate.yaml", None).start()
    assert {problem.file for problem in refusal.value.problems} == {
        "callgate.yaml",
        "tools/a/t.yaml",
        "policies/p.yaml",
    }
    assert not (tmp_path / ".callgate").exists()


async def test_a_file_in_another_encoding_is_named(load):
    assert "t.yaml:2: error: not valid YAML: invalid trailing UTF-8 octet; save it as UTF-8" in str(
        (await load(encoding="latin-1")).problems[-1]
    )


async def test_text_that_looks_like_a_number_stays_as_typed(load):
    headers = "headers: {X-Version: 2.10, X-Account: 00123, X-Id: 12e3}, retry: {attempts: 02}"
    sales = (await load(CONFIG.replace("retry: {attempts: 2}", headers))).deployment.settings.upstreams["sales"]
    assert (list(sales.headers.values()), sales.retry.attempts) == (["2.10", "00123", "12e3"], 2)
