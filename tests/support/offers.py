"""Servers with resources and prompts, and a gateway's use of them below its MCP endpoint."""

import json
import sys
from pathlib import Path

from callgate_gateway.core.call import IMPLICIT_RUN, Api, Call
from callgate_gateway.pipeline.offers import as_call
from tests.support.waiting import until

SERVER = str(Path(__file__).with_name("resource_server.py"))


def allow(id="granted", **keys):
    return {"id": id, "decision": "allow", "agents": ["*"], **keys}


def deny(id="refused", **keys):
    return {"id": id, "decision": "deny", **keys}


class Server:
    def __init__(self, folder, name, **spec):
        self._path, self._spec = folder / f"{name}.json", {}
        self.change(**spec)
        self.settings = {"mcp": {"command": [sys.executable, "-S", SERVER, str(self._path)]}, "session": "shared"}

    def change(self, **spec):
        self._spec |= spec
        self._path.with_suffix(".new").write_text(json.dumps(self._spec))
        self._path.with_suffix(".new").replace(self._path)

    def asked(self, method):
        lines = self._path.with_suffix(".log").read_text().splitlines()
        return [params for name, params in map(json.loads, lines) if name == method]


class Offers:
    def __init__(self, running, agent="alice", run=IMPLICIT_RUN):
        self._running, self._name, self._run = running, agent, run

    @property
    def _agent(self):
        return self._running.gateway.snapshots.snapshot.deployment.keyring.agents[self._name]

    def _call(self, method, params):
        return as_call(Call(self._agent, Api("mcp"), "", run_id=self._run), method, params)

    async def ready(self):
        """When every server has listed, and its pins are read."""
        snapshots = self._running.gateway.snapshots
        await until(lambda: not snapshots.snapshot.unlisted_prefixes)
        return self

    async def listed(self):
        return await self._running.gateway.offers.listed(self._agent, self._run)

    async def uris(self):
        return [each["uri"] for each in (await self.listed()).resources]

    async def templates(self):
        return [each["uriTemplate"] for each in (await self.listed()).templates]

    async def prompts(self):
        return [each["name"] for each in (await self.listed()).prompts]

    async def instructions(self):
        return await self._running.gateway.offers.instructions(self._agent, self._run)

    async def ask(self, method, **params):
        return await self._running.gateway.call(self._call(method, params))

    async def read(self, uri):
        """Its text, or the error's code."""
        outcome = await self.ask("resources/read", uri=uri)
        return outcome.label if outcome.error else outcome.result.value["contents"][0]["text"]

    async def get(self, name, **arguments):
        """What the server was asked, or the error's code."""
        outcome = await self.ask("prompts/get", name=name, arguments=arguments)
        return outcome.label if outcome.error else json.loads(outcome.result.value["messages"][0]["content"]["text"])

    async def complete(self, ref, name, **context):
        ref = {"type": "ref/resource", "uri": ref} if "://" in ref else {"type": "ref/prompt", "name": ref}
        argument = {"name": name, "value": ""}
        outcome = await self.ask("completion/complete", ref=ref, argument=argument, context={"arguments": context})
        return outcome.label if outcome.error else outcome.result.value["completion"]

    async def subscribe(self, uri, on_update):
        return await self._running.gateway.offers.subscribe(self._call("resources/subscribe", {"uri": uri}), on_update)
