"""Working out every change that an import makes, before any is written."""

import os
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from callgate_gateway.auth.identity import hash_key, new_key
from callgate_gateway.cli.importing.clients import Entry, read_entries
from callgate_gateway.cli.importing.editing import read_settings, to_yaml, with_entries
from callgate_gateway.cli.importing.servers import Reference, Server, Skipped, Unwanted, outline, read_server
from callgate_gateway.cli.importing.upstreams import Draft, expanded, numbered, unused
from callgate_gateway.cli.output import Failure
from callgate_gateway.cli.starter import schema_comment, starter_files, write_files
from callgate_gateway.config.address import split_address
from callgate_gateway.config.checks import parse_url
from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.config.env_file import assignment, env_file, read_environment
from callgate_gateway.config.settings import Settings, UpstreamSettings
from callgate_gateway.config.state_location import STATE_FOLDER
from callgate_registry.files import Problem, Source
from callgate_registry.models import parse_model

AGENT = "assistant"
OPERATOR = "admin"

_LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1", "0.0.0.0")
_RUNS_CALLGATE = re.compile(r"(^|[/\\ ])(callgate(\.exe|@\S+)?|callgate_gateway\.cli) stdio\b")
_MADE_VARIABLE = re.compile(r"\$\{(MCP_\w+)\}")
_SETTINGS = """\
# Paths are relative to this file, and a variable is read from the environment or from {env_file}.
# `callgate check` reports every fault, and `callgate import FILE` adds more servers.
listen: 127.0.0.1:{port}

defaults:
  timeout: 1m   # for one call, which is what MCP clients usually allow
"""
_POLICY = """\
# Tools that the server marks as read-only, resources and prompts are allowed. Any other tool waits for approval.
# To let one through, add to the condition:  && tool.name != "{name}_some_tool"
"""
_STEERED = "approve-injected-targets"
_OWN_CALLS = "follow-own-calls"
_SAFETY = f"""\
# This holds for every server, including those that you add later. It grants nothing.
# It acts once an agent has read from a tool that is marked `untrusted`, or that its server calls open-world.
rules:
  - id: {_STEERED}
    decision: require_approval
    when: size(call.untrusted_targets) > 0
    message: Text from a third party may have steered this call.
"""
_BUILT_IN = f"""\
# The gateway's own tools. With these an agent can wait for a slow call or an approval, and see how its task stands.
# For a harness that names its runs, add gate_plan and gate_finish_step. Once tools have `undo`, add gate_rollback.
rules:
  - {{id: {_OWN_CALLS}, decision: allow, agents: [{AGENT}], tools: [gate_status, gate_wait]}}
"""


def plan_deployment(config: Path, source: Path) -> "Plan":
    """Raises FileExistsError if there is a deployment already."""
    files = starter_files(config)
    plan = Plan(config, source, "")
    in_use = {_local_port(server) for _, server in plan.servers}
    port = next(port for port in range(8080, 65536) if port not in in_use)
    plan.text = schema_comment(config, config, "settings") + _SETTINGS.format(env_file=plan.env_file.name, port=port)
    plan.files |= files
    plan.ignored += [f"/{STATE_FOLDER}/", ".*.state"]
    policies = config.parent / "policies"
    for path, text in ((policies / "safety.yaml", _SAFETY), (policies / "built-in.yaml", _BUILT_IN)):
        plan.files[path] = schema_comment(config, path, "policy") + text
    plan.add_servers(policies, {_STEERED, _OWN_CALLS}, None)
    if not plan.added:
        raise Failure(f"no server in {source} can be imported, so nothing was written: {'; '.join(plan.skipped)}")
    return plan


def plan_import(config: Path, source: Path) -> "Plan":
    plan = Plan(config, source, _text_of(config))
    deployment = load_deployment(config)  # It may have faults, such as a key's variable that only the gateway has.
    port = None
    with suppress(ValueError):
        port = split_address(str(deployment.written.get("listen") or Settings().listen))[1]
    policies = config.parent / str(deployment.written.get("policies") or "policies")
    plan.add_servers(policies, set(deployment.policy.sources), port)
    if plan.faulty and not plan.added and not plan.present:
        raise Failure(f"no server in {source} can be imported: {'; '.join(plan.skipped)}")
    return plan


class Plan:
    def __init__(self, config: Path, source: Path, text: str) -> None:
        self.config, self.env_file, self.text = config, env_file(config), text
        self.added: dict[str, str] = {}  # Each upstream's name, and the client's name for it.
        self.present: dict[str, str] = {}
        self.skipped: list[str] = []
        self.faulty = False
        self.notes: list[str] = []
        self.unset: list[str] = []
        self.agents: dict[str, str] = {}  # New keys, by their holders' names.
        self.operators: dict[str, str] = {}
        self.variables: dict[str, str] = {}
        self.files: dict[Path, str] = {}
        self.ignored = [f"/{self.env_file.name}"]
        self._written = read_settings(text, config.name)
        self._upstreams = dict(self._section("upstreams"))
        problems: list[Problem] = []
        self._environ = read_environment(config, problems)
        if problems:
            raise Failure(f"nothing was imported; fix this first: {problems[0]}")
        entries = read_entries(source)
        self.client = entries[0].client
        self.servers: list[tuple[Entry, Server]] = []
        for entry in entries:
            try:
                server = read_server(entry)
                _refuse_callgate(entry, server)
                self.servers.append((entry, server))
            except Skipped as reason:
                self._skip(entry, reason)

    def add_servers(self, policies: Path, rule_ids: set[str], own_port: int | None) -> None:
        defaults: dict[str, set[str | None]] = defaultdict(set)
        for name, default, _ in (reference for _, server in self.servers for reference in server.references()):
            defaults[name].add(default)
        in_settings = set(re.findall(r"\$\{(\w+)", self.text))
        stored = read_environment(self.config, [], {})
        self._taken = {*self._environ, *in_settings, *defaults}
        self._free_to_set = {
            name
            for name, given in defaults.items()
            if len(given) == 1 and (stored[name] in given if name in stored else name not in in_settings)
        }
        for entry, server in self.servers:
            try:
                if own_port and _local_port(server) == own_port:
                    raise Unwanted("it is Callgate itself")
                self._add(entry, server)
            except Skipped as reason:
                self._skip(entry, reason)
        if self.added:
            agents = self._add_key_holders()
            self._insert("upstreams", {name: self._upstreams[name] for name in self.added})
            for name in self.added:
                self._add_policy(name, agents, policies, rule_ids)

    def write(self) -> None:
        """The settings come last, so that a running gateway never has a server without its secrets and rules."""
        if not self.added:
            return
        gitignore = self.config.parent / ".gitignore"
        files = {}
        if missing := [line for line in self.ignored if line not in _text_of(gitignore).splitlines()]:
            files[gitignore] = _appended(gitignore, "".join(f"{line}\n" for line in missing))
        lines = [assignment(*variable) for variable in self.variables.items()]
        lines += [f"# {name}=\n" for name in self.unset]
        files[self.env_file] = _appended(self.env_file, "".join(lines))
        write_files({**files, **self.files, self.config: self.text}, private=[self.env_file])

    def _skip(self, entry: Entry, reason: Skipped) -> None:
        self.skipped.append(f'"{entry.name}": {reason}')
        self.faulty |= not isinstance(reason, Unwanted)

    def _add(self, entry: Entry, server: Server) -> None:
        for name in numbered(wanted := _upstream_name(entry.name), "-"):
            draft = Draft(name, server, Path(os.path.abspath(self.config)).parent, self._taken, self._free_to_set)
            environ = {**draft.variables, **self._environ}
            if name not in self._upstreams:
                break
            if _connection(there := self._upstreams[name], environ) == _connection(draft.settings, environ):
                self.present[name] = entry.name
                for key in ("include_tools", "exclude_tools"):
                    if key in draft.settings and draft.settings[key] != there.get(key):
                        self.notes.append(f"{name}: it is left as it is, without {key}: {draft.settings[key]}")
                return
            # A replaced key, or a second account: nothing says which, nor whose value is the newer.
            is_free = name not in self.added and name not in self.present
            if is_free and (changed := _changed_variables(there, draft.settings, environ)):
                self.present[name] = entry.name
                self.notes.append(
                    f"{name}: the client has another value for {', '.join(changed)}. To use it, edit "
                    f"{self.env_file.name}; to add a second server, rename the client's entry"
                )
                return
        _validate(draft, server, environ)
        if name != wanted:
            draft.notes.append(f"{wanted} is another server, or has other values")
        self.added[name], self._upstreams[name] = entry.name, draft.settings
        self.notes += [f"{name}: {note}" for note in draft.notes]
        self.variables |= draft.variables
        self._environ = environ
        self._taken |= {*draft.variables}
        for variable, default, _ in server.references():
            if not default and not environ.get(variable, "").strip() and variable not in self.unset:
                self.unset.append(variable)

    def _add_key_holders(self) -> list[str]:
        """Someone must be able to call, and someone to approve. Gives the agents that get the new servers."""
        agents, operators = list(map(str, self._section("agents"))), self._section("operators")
        if not agents:
            self.agents[AGENT] = new_key()
            self._insert("agents", {AGENT: {"key_sha256": hash_key(self.agents[AGENT])}})
        roles = {str(each.get("role")).lower() for each in operators.values() if isinstance(each, dict)}
        if roles <= {"auditor"} and not self._written.get("jwt"):
            self.operators[name := unused(OPERATOR, "-", operators)] = new_key()
            self._insert("operators", {name: {"key_sha256": hash_key(self.operators[name]), "role": "admin"}})
        if agents or self._written.get("jwt"):
            self.notes.append(f"the new rules are for these agents: {', '.join(agents or [AGENT])}")
        return agents or [AGENT]

    def _add_policy(self, name: str, agents: list[str], folder: Path, rule_ids: set[str]) -> None:
        allow = {"id": unused(f"use-{name}", "-", rule_ids), "decision": "allow", "agents": agents, "upstreams": [name]}
        hold = {
            "id": unused(f"approve-{name}", "-", rule_ids),
            "decision": "require_approval",
            "upstreams": [name],
            "when": 'tool.effect != "read"',
            "message": "This tool may change something, so a person must approve the call.",
        }
        rule_ids |= {str(allow["id"]), str(hold["id"])}
        paths = (folder / f"{stem}.yaml" for stem in numbered(name, "-"))
        path = next(path for path in paths if not os.path.lexists(path) and path not in self.files)
        rules = [{**allow, "tools": ["*"], "resources": ["*"], "prompts": ["*"]}, hold]
        comment = schema_comment(self.config, path, "policy") if "yaml-language-server" in self.text else ""
        self.files[path] = comment + _POLICY.format(name=name) + to_yaml({"rules": rules})

    def _section(self, key: str) -> dict[str, Any]:
        if not isinstance(section := self._written.get(key) or {}, dict):
            raise Failure(f"nothing was imported, since `{key}` in {self.config} is not a mapping")
        return section

    def _insert(self, section: str, entries: dict[str, Any]) -> None:
        self.text = with_entries(self.text, self.config.name, section, entries)


def _upstream_name(name: str) -> str:
    """It starts each tool's name, so it is short, and starts with a letter."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    plain = re.sub(r"[^a-z0-9_]+", "-", plain).strip("-_")[:32].rstrip("-_") or "server"
    return plain if plain[0].isalpha() else f"mcp-{plain}"


def _refuse_callgate(entry: Entry, server: Server) -> None:
    values = (*server.command, *server.headers.values())
    text = " ".join(map(outline, values))
    has_key = re.search(r"Bearer cg_", text) or any(each.name == "CALLGATE_KEY" for each in server.references())
    if _RUNS_CALLGATE.search(text) or has_key or entry.name.lower() == "callgate":
        raise Unwanted("it is Callgate itself")


def _local_port(server: Server) -> int | None:
    """The port on this machine that it is reached at, directly or through a bridge such as mcp-remote."""
    words = [outline(word) for word in server.command]
    bridged = words if any(re.search("mcp-remote|mcp-proxy", word) for word in words) else []
    urls = map(parse_url, (outline(server.url), *bridged))
    return next((url.port for url in urls if url.host in _LOCAL_HOSTS), None)


def _connection(upstream: Any, environ: dict[str, str]) -> object:
    """What makes two entries the same server."""
    upstream = expanded(upstream, environ)[0]
    if not isinstance(upstream, dict) or not isinstance(mcp := upstream.get("mcp"), dict):
        return None
    return [*(mcp.get(key) or None for key in ("command", "env", "cwd", "url")), upstream.get("headers") or None]


def _changed_variables(there: Any, drafted: dict[str, Any], environ: dict[str, str]) -> list[str]:
    """Those of `there` that an import made, if only their values set the two entries apart."""
    old, new = (_MADE_VARIABLE.findall(to_yaml(each)) for each in (there, drafted))
    if len(old) != len(new):
        return []
    values = {before: environ.get(after, "") for before, after in zip(old, new, strict=True)}
    if _connection(there, environ | values) != _connection(drafted, environ):
        return []
    return [name for name, value in values.items() if environ.get(name) != value]


def _validate(draft: Draft, server: Server, environ: dict[str, str]) -> None:
    """One entry that the gateway would refuse must not stop the rest. A variable may be set later."""
    samples = {reference.name: "1" for reference in server.references() if not reference.default}
    if server.url and isinstance(first := server.url[0], Reference) and not first.default:
        samples[first.name] = "http://host:1"
    settings, problems = expanded(draft.settings, {**environ, **samples})
    parse_model(UpstreamSettings, settings, Source(""), problems)
    if errors := [problem.message for problem in problems if not problem.warning]:
        raise Skipped(errors[0])


def _text_of(path: Path) -> str:
    try:
        return path.read_bytes().decode() if path.exists() else ""
    except UnicodeDecodeError:
        raise Failure(f"nothing was imported: save {path} as UTF-8") from None


def _appended(path: Path, lines: str) -> str:
    text = _text_of(path)
    return text + ("\n" if text and not text.endswith("\n") else "") + lines
