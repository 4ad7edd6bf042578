"""callgate halt and resume"""

from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from callgate_gateway.cli.options import Config, Json, ask_gateway
from callgate_gateway.cli.output import Failure, print_answer, print_table
from callgate_gateway.cli.terminal import say

Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Recorded, and shown to the agent that it stops.")]
Everything = Annotated[bool, typer.Option("--all", help="Every call of every agent.")]
Agent = Annotated[str | None, typer.Option(metavar="NAME", help="This agent; with --run, the run's agent.")]
Tool = Annotated[str | None, typer.Option(metavar="NAME", help="This tool.")]
Upstream = Annotated[str | None, typer.Option(metavar="NAME", help="Every tool of this upstream.")]
Run = Annotated[str | None, typer.Option(metavar="ID", help="This run and its children.")]


def halt(
    everything: Everything = False,
    agent: Agent = None,
    tool: Tool = None,
    upstream: Upstream = None,
    run: Run = None,
    reason: Reason = None,
    show: Annotated[bool, typer.Option("--list", help="Only show what is halted.")] = False,
    config: Config = None,
    json: Json = False,
) -> None:
    """The kill switch. With no option, it halts everything."""
    if show:
        if any((everything, agent, tool, upstream, run, reason)):
            raise Failure("--list shows every halt, so it goes alone")
        return _list_halts(config, json)
    target = _target(config, everything, agent, tool, upstream, run)
    made = ask_gateway(config, "POST", "/admin/halts", json={**target, "reason": reason})
    return print_answer(
        json, made, f"Halted {_subject(made)}. Lift it with: callgate resume {made['id']}", *_warnings(made)
    )


def resume(
    halt_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A halt's id.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="The halt of everything, but not narrower ones.")] = False,
    agent: Agent = None,
    tool: Tool = None,
    upstream: Upstream = None,
    run: Run = None,
    renew: Annotated[bool, typer.Option("--renew", help="With --run: start its budget and limits afresh.")] = False,
    config: Config = None,
    json: Json = False,
) -> None:
    """Lift a halt, named by its id or by the options that made it; or, with --run, a run's pause."""
    if renew and run is None:
        raise Failure("--renew needs --run")
    if halt_id is not None and any((everything, agent, tool, upstream, run)):
        raise Failure("name the halt by its id or by options, not both")
    if halt_id is not None:
        return _lift(config, [halt_id], json)
    target = _target(config, everything, agent, tool, upstream, run)
    halts = [each for each in ask_gateway(config, "GET", "/admin/halts")["halts"] if each.items() >= target.items()]
    if len({each["operator"] for each in halts}) > 1:  # One person's all-clear must not lift another's halt unread.
        made = ", ".join(f"{each['id']} by {each['operator']}" for each in halts)
        advice = "see their reasons with `callgate halt --list`, and lift each by its id"
        raise Failure(f"several operators have halted {_subject(target)} ({made}); {advice}")
    if run is not None and (renew or not halts):
        body = {"agent": target["agent"], "run": run, "renew": renew}
        resumed = ask_gateway(config, "POST", "/admin/runs/resume", json=body)
        if warning := resumed.get("warning"):
            say(f"Warning: {warning} Add --renew to start it afresh.", stderr=True)
        if not halts:
            return print_answer(json, resumed, f"Resumed {_subject(target)}.")
    if not halts:
        raise Failure(f"there is no halt of {_subject(target)}; see `callgate halt --list`")
    return _lift(config, [each["id"] for each in halts], json)


def _lift(config: Path | None, ids: list[str], json: bool) -> None:
    lifted = [ask_gateway(config, "DELETE", f"/admin/halts/{quote(each, safe='')}") for each in ids]
    last = lifted[-1]
    said = f"Lifted a halt of {_subject(last)}." if last.get("warnings") else f"Resumed {_subject(last)}."
    several = [f"Lifted {each['id']}: {each['reason'] or 'no reason given'}" for each in lifted] if ids[1:] else []
    print_answer(json, last, *several, said, *_warnings(last))


def clear_run(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Whose run, if several use that id.")] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Let a run repeat its writes of unknown outcome, once you have checked them. It needs a running gateway."""
    cleared = ask_gateway(
        config, "POST", "/admin/runs/clear", json={"agent": agent or owner_of(config, run), "run": run}
    )
    print_answer(json, cleared, f"The run {run} of {cleared['agent']} may repeat those writes.")


def _target(
    config: Path | None, everything: bool, agent: str | None, tool: str | None, upstream: str | None, run: str | None
) -> dict[str, Any]:
    names = {"agent": agent if run is None else None, "tool": tool, "upstream": upstream, "run": run}
    given = [(scope, name) for scope, name in names.items() if name is not None]
    if len(given) + everything > 1:
        raise Failure("name one thing: --all, --agent, --tool, --upstream, or --run")
    if run is not None:
        return {"scope": "run", "name": run, "agent": agent or owner_of(config, run)}
    return {"scope": given[0][0], "name": given[0][1]} if given else {"scope": "all"}


def owner_of(config: Path | None, run: str) -> str:
    agents = ask_gateway(config, "GET", "/admin/runs/owners", params={"run": run})["agents"]
    if not agents:
        raise Failure(f'no agent has a run "{run}"; `callgate runs list` shows them')
    if len(agents) > 1:
        raise Failure(f'{" and ".join(agents)} have a run "{run}"; say whose with --agent')
    return str(agents[0])


def _subject(halt: dict[str, Any]) -> str:
    from callgate_gateway.core.wording import halt_subject

    return halt_subject(halt["scope"], halt.get("name"), halt.get("agent"))


def _warnings(answer: dict[str, Any]) -> list[str]:
    return [f"Warning: {warning}" for warning in answer.get("warnings", ())]


def _list_halts(config: Path | None, json: bool) -> None:
    halts = ask_gateway(config, "GET", "/admin/halts")["halts"]
    if json or not halts:
        return print_answer(json, {"halts": halts}, "Nothing is halted.")
    rows = ((each["id"], _subject(each), each["time"], each["operator"], each["reason"]) for each in halts)
    return print_table(["ID", "HALTED", "SINCE", "BY", "REASON"], rows)
