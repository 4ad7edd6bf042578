import pytest

from callgate_gateway.analysis.evaluation.suite import read_suite, unknown_tools

TASK = "{id: a, goal: Café, expect: 'true'}"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "s.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        problems = []
        return read_suite(tmp_path / "s.yaml", problems), {problem.line: problem.message for problem in problems}

    return read


def test_every_fault_is_found_at_once_with_its_line(read):
    _, faults = read(
        """tasks:
  - {id: a, goal: x, expcet: 'true'}
  - {id: b, goal: x, expect: 'calls.exists(c, c.name == "get")'}
  - {id: b, goal: x, expect: 'true'}
  - {id: c, goal: x}
  - {id: d, goal: ' ', expect: 'true'}
  - {id: e, goal: x, expect: 'answr == ""'}
  - {id: f, goal: x, check: {tool: get, expect: 'result.'}}
  - {id: g, goal: x, expect: 'calls[0].arguments.n == 1'}
  - {id: h, goal: x, expect: 'args.n == 1'}
  - {id: i, goal: x, check: {tool: get, args: {zip: 01234}}}
  - {id: j, goal: x, expect: 'calls.exists(c, c.outcome in ["denied", "ok"])'}
"""
    )
    words = ['"expect"', 'no field "name"', "also on line 3", "nothing could fail", "blank", "answr", "not a valid CEL"]
    words += ['no field "arguments"', "it sees calls and answer", "in quotes", 'never "ok"']
    assert [line for line, word in enumerate(words, 2) if word not in faults.get(line, "")] == [], faults


def test_a_misspelt_tool_in_an_expect_is_a_warning(read):
    expect = 'calls.all(c, c.tool == "get" || "gte" == c.tool || c.args.tool == "saw")'
    tasks, _ = read(f"- {{id: a, goal: x, expect: '{expect}'}}")
    [problem] = unknown_tools(tasks, ["get"])
    assert problem.warning and 'no tool "gte"' in problem.message


@pytest.mark.parametrize("content", ["", "tasks:", "tasks: []", "hello", "tasks: {id: a}"])
def test_a_file_without_tasks_is_an_error(read, content):
    tasks, faults = read(content)
    assert tasks == [] and len(faults) == 1


@pytest.mark.parametrize(
    "content",
    [f"\ufefftasks:\r\n- {TASK}\r\n", f"- {TASK}".encode("utf-16"), "- {id: a, goal: Café, expect: true, check: }"],
)
def test_a_suite_is_read_as_people_save_it(read, content):
    tasks, faults = read(content)
    assert ([(task.id, task.goal) for task in tasks], faults) == ([("a", "Café")], {})


def test_an_id_that_looks_like_a_number_stays_as_typed(read):
    tasks, _ = read("- {id: 1.10, goal: x, expect: true}\n- {id: 1.1, goal: x, expect: true}")
    assert [task.id for task in tasks] == ["1.10", "1.1"]


def test_expect_reads_long_runs_and_may_name_its_variable_call(read):
    [task], _ = read(
        """- {id: a, goal: x, expect: 'calls.exists(call, call.result.rows[0].n == 2 && call.tool == "b")'}"""
    )
    rows = {"rows": [{"n": 2.0, "big": 2**70}] * 2000}
    calls = [{"tool": "a", "args": {}, "outcome": "success", "result": rows}] * 30
    assert task.why_unmet(calls, "") == "Its expect is false."
    assert task.why_unmet([*calls, calls[0] | {"tool": "b"}], "") is None
