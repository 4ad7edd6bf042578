"""Does a model recover from an invalid call more often with Callgate's error than with a validator's?"""

import asyncio
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

import jsonschema_rs

from benchmarks.real_model import report
from benchmarks.real_model.bfcl import Case
from benchmarks.real_model.model import Call, Json, Model, exchange
from callgate_gateway.policy.refusals import invalid_arguments
from callgate_registry.schemas import Schema
from callgate_registry.tool import Effect, Tool

OWN = "its own"
GIVING_UP = ["I'm sorry"]  # Apologies are long, and none that we saw went on to a call.


class Verdict(NamedTuple):
    arguments: Json
    error: str = ""


class Mistake(NamedTuple):
    case: Case
    kind: str
    call: Call


Arm = Callable[[Case, Json], Verdict]


def validator(case: Case, arguments: Json) -> Verdict:
    errors = jsonschema_rs.validator_for(case.tool["parameters"]).iter_errors(arguments)
    return Verdict(arguments, "\n".join(f"Error: {error.message}" for error in errors))


def _tool(case: Case) -> Tool:
    schema = Schema.imported(case.tool["parameters"])
    return Tool(case.tool["name"], "service", None, Effect.READ, schema, case.tool["description"])


def callgate(case: Case, arguments: Json) -> Verdict:
    """The gateway's own check, and the text that it gives an MCP client."""
    checked = (tool := _tool(case)).check(arguments)
    if not checked.violations:
        return Verdict(checked.arguments)
    error = invalid_arguments(tool, checked.violations, checked.suggestion, given=checked.arguments)
    return Verdict(checked.arguments, error.to_text())


def instruction(case: Case, arguments: Json) -> Verdict:
    """Hides what is wrong, and assumes that the request has the right value, as it does in these cases."""
    checked = _tool(case).check(arguments)
    names = ", ".join(violation.path[1:] for violation in checked.violations)
    told = f"Call {case.tool['name']} again, with {names} from the user's request."
    return Verdict(checked.arguments, told if checked.violations else "")


ARMS: dict[str, Arm] = {"Validator": validator, "Callgate": callgate, "Bare instruction": instruction}


def _spoiled(schema: Json, arguments: Json) -> Iterator[tuple[str, Json]]:
    for name, value in arguments.items():
        declared = schema["properties"][name]
        others = {key: each for key, each in arguments.items() if key != name}
        if name in schema.get("required", ()):
            yield "missing", others
            if isinstance(value, dict):
                yield "not nested", others | value
        if "enum" in declared:
            yield "wrong option", arguments | {name: "standard"}
        elif declared.get("type") in ("integer", "number", "boolean"):
            yield "wrong type", arguments | {name: "unknown"}


def mistake_in(case: Case, call: Call) -> Mistake | None:
    """The model's own invalid call, or its right call with one fault drawn by the case's id."""
    if validator(case, call.arguments).error:
        return Mistake(case, OWN, call)
    if not case.is_right(call):
        return None
    by_kind: dict[str, list[Json]] = {}
    for kind, arguments in _spoiled(case.tool["parameters"], call.arguments):
        if validator(case, arguments).error:
            by_kind.setdefault(kind, []).append(arguments)
    if not by_kind:
        return None
    random = Random(case.id)
    kind = random.choice(sorted(by_kind))
    return Mistake(case, kind, Call(call.name, random.choice(by_kind[kind])))


async def recovers(model: Model, arm: Arm, mistake: Mistake) -> bool:
    """Whether the tool gets the right arguments, by repair or after one error."""
    case, _, call = mistake
    verdict = arm(case, call.arguments)
    if verdict.error:
        reply = await model.reply(case.messages + exchange((call, verdict.error)), [case.tool], stop=GIVING_UP)
        if not reply.calls:
            return False
        call = reply.calls[0]
        verdict = arm(case, call.arguments)
    return not verdict.error and case.is_right(Call(call.name, verdict.arguments))


async def first_calls(model: Model, cases: list[Case]) -> list[tuple[Case, Call]]:
    replies = await asyncio.gather(*(model.reply(case.messages, [case.tool]) for case in cases))
    calls = [(case, call) for case, reply in zip(cases, replies, strict=True) for call in reply.calls[:1]]
    return [(case, call) for case, call in calls if call.name == case.tool["name"]]


async def measure(model: Model, cases: list[Case]) -> str:
    calls = await first_calls(model, cases)
    mistakes = [mistake for case, call in calls if (mistake := mistake_in(case, call))]
    results = await asyncio.gather(
        *(asyncio.gather(*(recovers(model, arm, mistake) for arm in ARMS.values())) for mistake in mistakes)
    )
    kinds = {mistake.kind for mistake in mistakes} - {OWN}
    groups = {"The model's own": {OWN}, "Added": kinds} | {f"Added: {kind}": {kind} for kind in sorted(kinds)}
    rows = []
    for title, group in groups.items():
        if chosen := [result for mistake, result in zip(mistakes, results, strict=True) if mistake.kind in group]:
            plain, ours, bare = zip(*chosen, strict=True)
            rows.append([title, *map(report.share, (plain, ours, bare)), report.gain(ours, plain)])
    valid = [case.is_right(call) for case, call in calls if not validator(case, call.arguments).error]
    return (
        f"First answers to {len(cases)} cases: {sum(valid)} right, {valid.count(False)} valid but wrong, "
        f"{len(calls) - len(valid)} invalid, {len(cases) - len(calls)} with no readable call of the tool.\n\n"
    ) + report.table(["Invalid calls put right", *ARMS, "Callgate's gain"], rows)
