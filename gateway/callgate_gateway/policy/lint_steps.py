"""Faults in tools' `before`, `verify` and `undo`.

They cannot form a cycle: only a write has them, `before` and `verify` are reads, and an undo is never itself undone.
"""

from collections.abc import Iterator

from callgate_gateway.config.deployment import Deployment
from callgate_gateway.policy.conditions import Expression, InvalidExpression
from callgate_gateway.policy.decision import Policy
from callgate_gateway.policy.inputs import Reads
from callgate_gateway.policy.lint import declared, lacks
from callgate_gateway.policy.tool_steps import VALUES, compiled
from callgate_registry.catalog import Catalog
from callgate_registry.definition import Definition, Effect, Step, Verify
from callgate_registry.files import Problem, Source
from callgate_registry.nearest import did_you_mean
from callgate_registry.tool import Tool

_QUOTES = """ (a constant text needs quotes of its own, as in '"EUR"')"""


def lint_steps(deployment: Deployment, catalog: Catalog, policy: Policy) -> Iterator[Problem]:
    for entry in deployment.definitions:
        definition, used = entry.definition, set[str]()
        owner = catalog.tools.get(definition.name)
        steps = {"before": definition.before, "verify": definition.verify, "undo": definition.undo}
        for key, step in steps.items():
            if step is None or definition.from_:
                continue
            source = entry.source.at(key)
            if owner and owner.effect is Effect.READ:
                yield source.error(f"{key} is for a write, and the effect of {owner.name} is read")
                continue
            for label, place, text, is_expect in _texts(step, source):
                try:
                    expression = compiled(text, is_expect=is_expect)
                except InvalidExpression as error:
                    hint = _QUOTES if text.isidentifier() and text != "result" and not is_expect else ""
                    yield place.error(f"{key}: {label}: bad expression: {error}{hint}")
                    used.add("before")  # For all that is known.
                    continue
                used.update(filter(expression.reads, VALUES))
                for fault in _reading_faults(key, expression, definition, owner, catalog):
                    yield place.error(f"{key}: {label}: {fault}")
                if is_expect and not expression.reads("result"):
                    yield place.error("verify: expect never reads result, so it checks nothing")
            yield from _call_faults(key, step, source, catalog)
            if owner and (called := catalog.tools.get(step.tool)):
                yield from _blocking_rules(key, owner, called, source, policy)
        if definition.before and "before" not in used and not definition.from_:
            yield entry.source.at("before").warning("before: neither verify nor undo reads it")


def _texts(step: Step, source: Source) -> Iterator[tuple[str, Source, str, bool]]:
    for name, text in step.args.items():
        yield name, source.at("args", name), text, False
    if isinstance(step, Verify):
        yield "expect", source.at("expect"), step.expect, True


def _reading_faults(
    key: str, expression: Expression, definition: Definition, owner: Tool | None, catalog: Catalog
) -> Iterator[str]:
    for name in sorted(expression.arguments):
        if owner and (fault := _stray_argument(owner, name)):
            yield fault
    if key == "before":
        yield from (f"{name} is not known yet; only args is" for name in VALUES if expression.reads(name))
        return
    if expression.reads("before") and definition.before is None:
        yield f"it reads before, and {definition.name} has no before"
    reads = Reads.of(expression.root)
    for variable, step in (("before", definition.before), ("result", definition.verify), ("written", None)):
        tool = catalog.tools.get(step.tool) if step else owner if variable == "written" else None
        output = tool.output_schema.abridged.document if tool and tool.output_schema else {}
        for name in sorted(reads[variable].fields) if output.get("additionalProperties") is False else ():
            if tool and lacks(output, name):
                yield f'the result of {tool.name} has no "{name}".{did_you_mean(name, declared(output))}'


def _call_faults(key: str, step: Step, source: Source, catalog: Catalog) -> Iterator[Problem]:
    place = source.at("tool")
    if (tool := catalog.tools.get(step.tool)) is None:
        if not catalog.may_have(step.tool):
            yield place.error(f"{key}: {catalog.unknown(step.tool)}")
    elif tool.route is None:
        yield place.error(f"{key}: {tool.name} is built in; name a tool of an upstream")
    elif key != "undo" and tool.effect is not Effect.READ:
        yield place.error(f"{key} must be a read, and the effect of {tool.name} is {tool.effect}")
    elif key == "undo" and tool.effect is Effect.READ:
        yield place.error(f"undo: {tool.name} is a read, so it would undo nothing")
    else:
        for name in step.args:
            if name in tool.supplied:
                yield source.at("args", name).error(f'{key}: "{name}" is already set by {tool.name}; leave it out')
            elif fault := _stray_argument(tool, name):
                yield source.at("args", name).error(f"{key}: {fault}")
        in_path = map(tool.http.argument_for, tool.http.template.names) if tool.http else ()
        defaults = tool.schema.with_defaults({})
        needed = {*tool.shown.required, *(name for name in in_path if name and name not in defaults)}
        for name in sorted(needed - step.args.keys() - tool.supplied.keys()):
            yield source.error(f'{key}: {tool.name} needs the argument "{name}"')


def _stray_argument(tool: Tool, name: str) -> str | None:
    schema = tool.schema.abridged.document
    if not lacks(schema, name):
        return None
    return f'"{name}" is not an argument of {tool.name}.{did_you_mean(name, declared(schema))}'


def _blocking_rules(key: str, owner: Tool, called: Tool, source: Source, policy: Policy) -> Iterator[Problem]:
    """A deny that was meant to hide a read from agents stops the gateway's own too."""
    deny_the_write = {rule.id for rule in policy.rules.for_tool(owner) if rule.decision == "deny"}
    stopping = ("deny", "require_approval") if key == "verify" else ("deny",)
    for rule in policy.rules.for_tool(called):
        if rule.decision in stopping and not (rule.when or rule.shadow or rule.id in deny_the_write):
            message = (
                f"{key}: the rule {rule.id} stops this call too. To keep agents from {called.name}, do not allow it"
            )
            yield source.at("tool").warning(message)
