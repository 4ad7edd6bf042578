import subprocess
import sys

from tests.support.commands import environment

TOOL = """\
name: pay
upstream: api
when_not_to_use: Twice.
http: {path: /pay}
input_schema:
  type: object
  properties:
    amount: {type: strng}
    payee: {type: string, pattern: '^\\p{L}+$'}
"""


def write(folder, tool):
    (folder / "callgate.yaml").write_text("upstreams: {api: {url: 'http://127.0.0.1:1'}}")
    (folder / "tools").mkdir()
    (folder / "tools/pay.yaml").write_text(tool)


async def problems(callgate):
    return [
        (each["file"], each["line"], each["message"]) for each in (await callgate("check", "--json")).json["problems"]
    ]


async def test_a_fault_elsewhere_in_a_definition_does_not_hide_those_of_its_schemas(callgate, tmp_path):
    write(tmp_path, TOOL + "efect: read\noutput_schema:\n  minProperties: -1\n")
    in_input, elsewhere, in_output = await problems(callgate)

    assert in_input[:2] == ("tools/pay.yaml", 8) and in_input[2].startswith("bad schema: 'strng' is not")
    assert elsewhere[1] == 10 and "efect" in elsewhere[2]
    assert in_output == ("tools/pay.yaml", 12, "bad schema: -1 is less than the minimum of 0.")


async def test_a_fault_that_compiling_finds_is_reported_once(callgate, tmp_path):
    write(tmp_path, TOOL)
    assert await problems(callgate) == [
        ("tools/pay.yaml", 8, 'bad schema: "strng" is not a type. Did you mean "string"?')
    ]


async def test_a_schema_is_held_to_its_own_dialect(callgate, tmp_path):
    draft_7 = "output_schema: {$schema: 'http://json-schema.org/draft-07/schema#', items: [{type: string}]}\n"
    write(tmp_path, TOOL.replace("strng", "string") + draft_7)
    assert await problems(callgate) == []


def test_loading_the_files_to_serve_them_does_not_pay_for_the_library(tmp_path):
    write(tmp_path, TOOL)
    script = "import sys, pathlib, callgate_gateway.app; from callgate_gateway.config.deployment import *; "
    script += "print(len(load_deployment(pathlib.Path('callgate.yaml')).schemas), 'jsonschema' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment(), text=True)
    assert printed.split() == ["1", "False"]
