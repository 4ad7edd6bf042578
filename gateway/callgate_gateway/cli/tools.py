"""callgate tools"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from callgate_gateway.cli.answer_text import answer_rows
from callgate_gateway.cli.options import Config, Json, ask_gateway, default_config
from callgate_gateway.cli.output import Failure, print_answer, print_json, print_lines, print_table
from callgate_gateway.cli.terminal import console, json_text, say, say_lines, styled
from callgate_gateway.core.hidden import visible

app = typer.Typer(help="Inspect and call tools.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The tool's name.")]
AsAgent = Annotated[str | None, typer.Option(metavar="NAME", help="Only what this agent may call.")]


@app.command()
def diff(
    name: Annotated[
        str | None, typer.Argument(help="A name, a digest or an upstream. With none, every change.")
    ] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Also print each definition in full.")] = False,
    config: Config = None,
    json: Json = False,
) -> None:
    """Show the definitions that the running gateway holds back because they are new or changed."""
    query = ({"name": name} if name else {}) | ({"whole": "true"} if whole else {})
    answer = ask_gateway(config, "GET", "/admin/tools/changes", params=query)
    unchecked = answer.get("unchecked", [])
    if json or not (answer["changes"] or unchecked):
        print_answer(json, answer, "Nothing is held back.")
        return
    for each in unchecked:
        say(f"Whether {each['upstream']} has changed its tools is not known: {each['problem']}", style="yellow")
        say(f"Trusted earlier: {', '.join(each['pinned']) or 'none'}")
    for change in answer["changes"]:
        say(
            styled(change["tool"], "bold"),
            f"  {change['change']}; accept exactly this with: ",
            f"callgate tools accept {change['digest']}",
        )
        print_lines(_difference_lines(change["differences"]))
        if whole:
            print_json(change["offered"])
        elif not change["differences"]:
            print_lines(map(visible, change["diff"][3:]))
        say()


def _difference_lines(differences: list[dict[str, Any]]) -> Iterator[str]:
    """Changed words are bracketed as git does it, so that they show without colour too."""
    in_colour = console().color_system is not None
    for each in differences:
        yield visible(
            f"  parameter {each['parameter']}  ({each['path']})" if each["parameter"] else f"  {each['path']}"
        )
        for side, sign, marks, colour in (("before", "-", "[-{}-]", "red"), ("after", "+", "{{+{}+}}", "green")):
            if each[side] is not None:
                marks = typer.style(marks, fg=colour, bold=True) if in_colour else marks
                parts = ((marks if part["changed"] else "{}").format(visible(part["text"])) for part in each[side])
                yield f"    {sign} {''.join(parts)}"


@app.command()
def accept(
    names: Annotated[
        list[str] | None, typer.Argument(help="Names or digests from `diff`, or upstreams. With none, every change.")
    ] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Serve definitions that are held back. Needs an admin's key."""
    answer = ask_gateway(config, "POST", "/admin/tools/accept", json={"tools": names or None})
    accepted = [f"Accepted {change['tool']} ({change['change']})." for change in answer["accepted"]]
    if not (accepted or json) and ask_gateway(config, "GET", "/admin/tools/changes").get("unchecked"):
        accepted = ["Nothing was accepted. Some upstreams have not listed their tools; see `callgate tools diff`."]
    print_answer(json, answer, *(accepted or ["Nothing is held back."]))


@app.command("list")
def list_tools(config: Config = None, agent: AsAgent = None, json: Json = False) -> None:
    """List the tools in the files. With no files, ask the gateway at CALLGATE_URL."""
    tools = _described(config, agent)
    if json:
        print_json({"tools": tools})
    else:
        rows = ((styled(tool["name"], "bold"), tool["effect"], _gist(tool["description"])) for tool in tools)
        print_table(["TOOL", "EFFECT", "DESCRIPTION"], rows)


@app.command()
def show(name: Name, config: Config = None, agent: AsAgent = None, json: Json = False) -> None:
    """Show one tool as agents see it."""
    from callgate_registry.nearest import did_you_mean

    tools = {tool["name"]: tool for tool in _described(config, agent)}
    if name not in tools:
        whose = f" that {agent} may call" if agent else ""
        raise Failure(f'no tool{whose} is named "{name}".{did_you_mean(name, tools)}')
    tool = tools[name]
    if json:
        print_json(tool)
        return
    say(styled(name, "bold"), styled(f"  {tool['effect']}", "dim"))
    say_lines(tool["description"])
    for key, heading in (("input_schema", "Arguments"), ("output_schema", "Result"), ("examples", "Examples")):
        if tool.get(key):
            say()
            say(heading, style="bold")
            say_lines(json_text(tool[key], indent=2))


@app.command()
def call(
    name: Name,
    arguments: Annotated[str, typer.Argument(help="A JSON object, or - to read one from standard input.")] = "{}",
    run: Annotated[str | None, typer.Option(metavar="ID", help="The run that the call belongs to.")] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Call a tool through the running gateway at CALLGATE_URL (default: the settings' address) with CALLGATE_KEY."""
    from callgate_gateway.cli.remote import Remote, refused

    remote = Remote(config)
    headers = {"Content-Type": "application/json"}
    if run:
        if not run.isprintable() or run != run.strip():
            raise Failure("a run id is printable text with no space at either end")
        headers["X-Run-Id"] = run
    # The arguments go as typed: judging them is the gateway's job, and it records what it refuses.
    body = sys.stdin.buffer.read() if arguments == "-" else os.fsencode(arguments)
    path = "/v1/tools/" + quote(os.fsencode(name), safe="").replace(".", "%2E")
    answer = remote.send("POST", path, content=body, headers=headers)
    if "success" not in answer:
        raise Failure("the answer is not Callgate's; check CALLGATE_URL")
    if json:
        print_json(answer)
    elif not answer["success"] and answer["error"]["code"] == "unauthenticated":
        raise refused(path, answer["error"])
    else:
        print_table(["", ""], answer_rows(answer))
    if not answer["success"]:
        raise typer.Exit(1)


def _gist(description: str) -> str:
    from callgate_gateway.core.wording import shorten

    return shorten(description.partition("\n")[0])


def _described(config: Path | None, agent: str | None) -> list[dict[str, Any]]:
    if os.environ.get("CALLGATE_URL") and config is None and not default_config().exists():
        if agent:
            raise Failure("--agent needs the deployment's files (-c); a gateway lists the tools of CALLGATE_KEY")
        tools = ask_gateway(config, "GET", "/v1/tools").get("tools")
        if not isinstance(tools, list):
            raise Failure("the answer is not Callgate's; check CALLGATE_URL")
        return tools

    from callgate_gateway.api.http import describe
    from callgate_gateway.cli.files import sound_snapshot
    from callgate_registry.nearest import did_you_mean

    snapshot = sound_snapshot(config)
    agents = snapshot.deployment.keyring.agents
    if agent and agent not in agents:
        raise Failure(f'no agent is named "{agent}".{did_you_mean(agent, agents)}')
    return list(map(describe, snapshot.tools_for(agents[agent]) if agent else snapshot.tools.values()))
