"""Files as people type them: each is read as it was meant, or refused with its file, line and cause."""

import json

import jsonschema
import pytest
import yaml

CONFIG = """\
listen: 127.0.0.1:8080
agents:
  analyst:
    key: key-of-the-analyst
    roles: [reader]
upstreams:
  sales:
    url: http://127.0.0.1:1
    headers: {Authorization: "Bearer ${SALES_TOKEN}"}
    timeout: 90s
"""
TOOL = """\
name: query
when_not_to_use: For orders.
upstream: sales
http:
  method: GET
  path: /sales/{region}
input_schema:
  type: object
  properties:
    region: {type: string}
    top: {type: integer, maximum: 10}
  required: [region]
"""
JSON_TOOL = """\
{
  "name": "lemon",
  "when_not_to_use": "For limes.",
  "upstream": "sales",
  "http": {"path": "/lemon"}
}
"""
POLICY = """\
rules:
  - id: read
    decision: allow
    roles: [reader]
    tools: [query]
    when: args.region != "x"
limits:
  - {id: few, per: agent, calls: 5, window: 90s}
tests:
  - {agent: analyst, tool: query, args: {region: eu}, expect: allow}
"""
FILES = {"callgate.yaml": CONFIG, "tools/t.yaml": TOOL, "tools/j.json": JSON_TOOL, "policies/p.yaml": POLICY}
C, T, J, P = FILES
STRING, MAXIMUM, PATH, WHEN = "{type: string}", "maximum: 10", "/sales/{region}", 'args.region != "x"'


@pytest.fixture
def write(tmp_path, monkeypatch):
    for name, value in {"SALES_TOKEN": "token-of-sales", "EMPTY": "", "BLANK": " \n"}.items():
        monkeypatch.setenv(name, value)

    def write(file, old, new):
        assert old in FILES[file]
        for name, text in {**FILES, file: FILES[file].replace(old, new)}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())

    return write


@pytest.fixture
def problems(callgate, write):
    async def problems(*edit):
        write(*edit)
        return (await callgate("check", "--json")).json["problems"]

    return problems


@pytest.mark.parametrize(
    ("file", "old", "new", "line", "cause"),
    [
        (T, MAXIMUM, "maximum: 10,000", 11, "comma"),
        (T, MAXIMUM, "maximum: 2,5", 11, "comma"),
        (T, MAXIMUM, "enum: [1,000, 2,000]", 11, "comma"),
        (T, MAXIMUM, "enum: [1,500, 2,500]", 11, "comma"),
        (T, MAXIMUM, "description: How many, at most", 11, "comma"),
        (T, MAXIMUM, "maximum:10", 11, "space after"),
        (T, MAXIMUM, "maximum: 1e999", 11, "too large"),
        (T, MAXIMUM, "maximun: 10", 11, 'Did you mean "maximum"'),
        (T, MAXIMUM, "max: 10", 11, '"maximum"'),
        (T, MAXIMUM, "maxLength: 10", 11, "only for string"),
        (T, MAXIMUM, "enum: [one]", 11, "can never"),
        (T, STRING, "{enum: [01234]}", 10, "quotes"),
        (T, STRING, "{type: string, min_length: 1}", 10, 'Did you mean "minLength"'),
        (T, STRING, "{anyOf: [{type: array, items: {patern: a}}]}", 10, 'Did you mean "pattern"'),
        (T, STRING, "{type: string, format: datetime}", 10, 'Did you mean "date-time"'),
        (T, STRING, r'{type: string, pattern: "\beu\b"}', 10, "backspace"),
        (T, STRING, r'{type: string, pattern: "\d+"}', 10, "single quotes"),
        (T, "    top:", "  top:", 11, "under properties"),
        (T, "  required:", "  requried:", 12, 'Did you mean "required"'),
        (T, "input_schema:", "output_schema: {typ: object}\ninput_schema:", 7, 'Did you mean "type"'),
        *[
            (T, PATH, f"'/sales/{placeholder}'", 6, "{region}")
            for placeholder in (":region", "<region>", "<string:region>", "[region]", "${region}", "$region")
        ],
        *[(T, PATH, f"'/s/{each}'", 6, "{region}") for each in ("{{region}}", "{region:str}", "*region", "a.:region")],
        (T, PATH, "/sales?region=:region", 6, "query"),
        (T, PATH, "{region}", 6, "quotes"),
        (T, PATH, "{region}/sales", 6, "quotes"),
        (T, "\n  method: GET\n  path: " + PATH, " {path: /sales/{region}}", 4, "quotes"),
        (T, "For orders.", "Note: for orders.", 2, "quotes"),
        (T, "For orders.", r'"\ud83c"', 2, "half of"),
        (T, "  method", "\tmethod", 5, "tab"),
        (J, "For limes.", r"\udf4b", 3, "half of"),
        (J, '"sales",', '"sales", // ours', 4, "comments"),
        (J, '"sales",', '"sales", # ours', 4, "comments"),
        (J, '  "upstream"', '  /* ours */ "upstream"', 4, "comments"),
        (J, '"/lemon"}', '"/lemon"},', 5, "comma"),
        (J, '"sales"', "'sales'", 4, "double quotes"),
        (J, '"sales"', "sales", 4, "double quotes"),
        (J, '"sales",', '"sales", "timeout": NaN,', 4, "NaN"),
        (J, '"sales",', '"sales",\n"name": "lime",', 5, "repeated (first on line 2)"),
        (J, '"path"', '\n"pth"', 6, 'Did you mean "path"'),
        (C, "SALES_TOKEN", "EMPTY", 9, "EMPTY is empty"),
        (C, "SALES_TOKEN", "BLANK", 9, "BLANK is empty"),
        (C, "SALES_TOKEN", "EMPTY:-${SALES_TOKEN}", 9, "another"),
        (C, "${SALES_TOKEN}", "$SALES_TOKEN", 9, "${NAME}"),
        (C, "${SALES_TOKEN}", "{{ SALES_TOKEN }}", 9, "${NAME}"),
        (C, '"Bearer ${SALES_TOKEN}"', "${SALES_TOKEN}", 9, "quotes"),
        (C, "Bearer ", "Bearer\u00a0", 9, "U+00A0"),
        (C, "    roles: [", "    roles:\u00a0[", 5, "U+00A0"),
        (C, "listen:", "```yaml\nlisten:", 1, "Markdown"),
        (P, "calls: 5", "calls: 5, cost: ", 8, "blank"),
        (C, '"Bearer ${SALES_TOKEN}"', "", 9, "blank"),
        (C, "upstreams:", "upstreams:\n  git: {mcp: {url: 'http://127.0.0.1:1/<team>'}}", 7, "placeholder"),
        (C, ":1\n", ":1/{tenant}\n", 8, "placeholder"),
        (C, "[reader]", "reader, support", 5, "[a, b]"),
        (C, "[reader]", "reader support", 5, "[a, b]"),
        (P, "[reader]", "reader support", 4, "[a, b]"),
        (P, "[reader]", "reader|support", 4, "[a, b]"),
        (T, STRING, "{type: [string, integer], enum: [01234]}", 10, "quotes"),
        (T, STRING, "{type: array, items: {type: string}, default: [01234]}", 10, "quotes"),
        (C, "90s", "1M", 10, "minutes or months"),
        (C, "90s", "1m30", 10, "not a duration"),
        (C, "timeout: 90s", "retry: {attempts: true}", 10, "number"),
        (C, "listen: ", "listen: http://", 1, "a host and a port"),
        (C, "upstreams:", "upstreams:\n  git: {mcp: {command: git-server --all}}", 7, "[a, b]"),
        (P, WHEN, "!(args.top > 1)", 6, "starts with !"),
        (P, WHEN, "!has(args.top) && true", 6, "starts with !"),
        (P, WHEN, "! has(args.top)", 6, "starts with !"),
        (P, WHEN, '"x" != args.region', 6, "quotes"),
        (P, "[query]", "[*]", 5, "quotes"),
        (P, "[query]", "[\u201cquery\u201d]", 5, "curly"),
        (P, "[query]", "[query lemon]", 5, "comma"),
        (P, "[query]", "\n      -query", 5, "space after"),
        (P, "region: eu", "region: 01234", 10, "quotes"),
        (P, "  - {id: few, per: agent,", "  id: few\n  per: agnt\n  calls: 1\n# ", 9, 'Did you mean "agent"'),
    ],
)
async def test_what_would_be_misread_is_refused_with_its_line_and_cause(problems, file, old, new, line, cause):
    found = await problems(file, old, new)
    errors = [each["message"] for each in found if (each["file"], each["line"], each["warning"]) == (file, line, False)]
    assert cause in "\n".join(errors), found


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        (T, "For orders.", "For order #1.", "comment"),
        (T, MAXIMUM, "widget: slider", "x-"),
        (T, MAXIMUM, "nullable: true", '"null"'),
        (T, STRING, "{type: string, format: date, default: 31/01/2024}", "default"),
        (T, "[region]", "[regoin]", 'Did you mean "region"'),
        (P, '"x"', '"${REGION}"', "callgate.yaml"),
    ],
)
async def test_what_may_have_been_meant_gets_a_warning(problems, file, old, new, cause):
    assert any(each["warning"] and cause in each["message"] for each in await problems(file, old, new))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        (C, ": ", ":\t"),
        (T, "\n", "\t\n\t\n\t# a remark\n"),
        (P, "[query]", "\n      -\tquery"),
        (C, "SALES_TOKEN", "EMPTY:-"),
        (C, "[reader]", "reader"),
        (C, "127.0.0.1:8080", "8080"),
        (C, "90s", "1 Minute 30 secs"),
        (C, "timeout: 90s", "loop: off\n    repair: 'No'\n    retry: {statuses: 503, attempts: '2'}"),
        (C, "agents:", "$schema: s.json\naudit: {redact_keys: pin, redact_patterns: 'a{1,2}'}\nagents:"),
        (T, MAXIMUM, "x-unit: rows, example: 3, deprecated: true, $comment: a, format: int32, enum: [1,2,100]"),
        (T, "    top:", "    maximun:"),
        (T, PATH, "/v1/{region}/things:batchGet/$count?at=12:30&filter[a]=b"),
        (T, "GET", "get\n  #"),
        (T, "upstream:", "labels: pii\nalternatives: lemon\nexamples: {region: eu}\npolling: 'on'\nupstream:"),
        (J, '{\n  "name"', '\ufeff{\n\t"$schema": "s.json",\n\t"name"'),
        (P, "[query]", "query\n    effects: Read\n    agents: analyst\n    upstreams: sales"),
        (P, "  - {id: few", "  {id: few"),
    ],
)
async def test_a_natural_form_is_accepted_by_the_loader_and_by_editors(problems, callgate, tmp_path, file, old, new):
    assert await problems(file, old, new) == []
    schema = (await callgate("schema", {C: "settings", P: "policy"}.get(file, "tools"))).json
    text = (tmp_path / file).read_text("utf-8-sig").replace("\t", " ").replace("off", "'off'")
    jsonschema.validate(yaml.safe_load(text), schema)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("{type: string, enum: [01234, 10115, 1.10, true]}", {"enum": ["01234", "10115", "1.10", "true"]}),
        ("{type: [string, 'null'], enum: [1e3, null], default: 1e3}", {"enum": ["1e3", None], "default": "1e3"}),
        ("{<<: {const: 007, default: 01}, type: string, default: 007}", {"const": "007", "default": "007"}),
        ("{x-codes: &codes [01, 02], type: string, enum: *codes}", {"enum": ["01", "02"], "x-codes": [1, 2]}),
        ("{type: integer, enum: [01, 02]}", {"enum": [1, 2]}),
        ("{type: boolean, default: off}", {"default": False}),
        ("{required: a, additionalProperties: no}", {"required": ["a"], "additionalProperties": False}),
        (
            r'{title: "é\ud83c\udf4b\\ud83c", const: \ud83c\udf4b}',
            {"title": "é🍋\\ud83c", "const": r"\ud83c\udf4b"},
        ),
    ],
)
async def test_a_schema_is_read_as_it_was_meant(callgate, write, typed, meant):
    write(T, "{type: integer, maximum: 10}", typed)
    shown = (await callgate("tools", "show", "query", "--json")).json
    assert meant.items() <= shown["input_schema"]["properties"]["top"].items()


@pytest.mark.parametrize(
    ("typed", "meant"), [("2 min", "2m"), ("1m30s", "90s"), ("24H", "1d"), ("1 day", "1d"), ("1H 30M", "90m")]
)
async def test_a_duration_is_read_as_it_was_meant(start, typed, meant):
    limit = {"id": "few", "per": "agent", "calls": 0, "window": typed}
    gateway = await start({"name": "a", "upstream": "api", "http": {"path": "/a"}}, policy={"limits": [limit]})
    assert f" {meant}" in (await gateway.error("a"))["message"]


async def test_a_port_alone_is_served_on_loopback_and_a_surrogate_pair_is_one_character(start):
    lemon = {"name": "lemon", "description": "🍋", "upstream": "api", "http": {"path": "/a"}}
    gateway = await start(lemon, listen=0)
    assert r"\ud83c\udf4b" in (gateway.folder / "tools/tools.json").read_text()
    assert gateway.url.startswith("http://127.0.0.1:")
    async with gateway.mcp() as client:
        assert "🍋" in [tool.description for tool in (await client.list_tools()).tools]


OPENAPI = """\
openapi: 3.0.3
paths:
  /towns:
    get:
      operationId: towns
      parameters:
        - {name: zip, in: query, schema: {type: string, enum: [01234, 10115]}}
"""


async def test_an_openapi_document_is_not_misread_either(callgate, write, problems, tmp_path):
    edit = C, "timeout: 90s", "openapi: api.txt"
    write(*edit)
    (tmp_path / "api.txt").write_text(OPENAPI)
    shown = (await callgate("tools", "show", "sales_towns", "--json")).json
    assert shown["input_schema"]["properties"]["zip"]["enum"] == ["01234", "10115"]
    for text, cause in [
        (OPENAPI.replace("type: string", "maximum: 10,000"), "comma"),
        (json.dumps(yaml.safe_load(OPENAPI)).replace('"in"', '"name": "code", "in"'), "repeated"),
    ]:
        (tmp_path / "api.txt").write_text(text)
        assert cause in str(await problems(*edit))


async def test_a_pattern_that_a_comment_cuts_short_is_warned_of(problems):
    [problem] = await problems(T, "region: " + STRING, "region:\n      type: string\n      pattern: ^issue #[0-9]+$")
    assert (problem["line"], "# starts a comment" in problem["message"]) == (12, True)


async def test_an_ordinary_word_that_a_url_makes_a_credential_is_warned_of(problems, monkeypatch):
    monkeypatch.setenv("SPACE", "analytics")
    [problem] = await problems(C, ":1\n", ":1/${SPACE}\n")
    assert (problem["line"], "SPACE looks like an ordinary word" in problem["message"]) == (8, True)
    assert await problems(C, "127.0.0.1:1\n", "${SPACE}.localhost:1\n") == []
