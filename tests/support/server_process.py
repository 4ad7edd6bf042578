"""A gateway in a process of its own, for tests that signal, kill or starve it."""

import asyncio
import re
from contextlib import asynccontextmanager

import httpx

from tests.support.commands import CALLGATE, environment
from tests.support.gateway import NO_TLS, Running
from tests.support.needs import ROOT


class ServerProcess(Running):
    def __init__(self, config, *options, source=ROOT, command=CALLGATE, env=None):
        """`source` is the checkout whose code `command` runs."""
        super().__init__(config, None)
        self._source = source
        self._env = environment(PYTHONPATH=str(source), **env or {})
        self._command = command
        self._options = options
        self.output = ""

    async def start(self):
        command = [*self._command, "serve", "-c", str(self.config), *self._options]
        self.process = await asyncio.create_subprocess_exec(
            *command, cwd=self._source, env=self._env, stderr=asyncio.subprocess.PIPE
        )
        self._stack.push_async_callback(self.kill)
        while not (
            found := re.search(r"Serving on (http://[\d.:]+)", line := (await self.process.stderr.readline()).decode())
        ):
            self.output += line
            assert line, self.output
        self.url = found[1]
        self._stack.callback(asyncio.create_task(self._read_output()).cancel)
        limits = httpx.Limits(max_connections=None)
        client = httpx.AsyncClient(base_url=self.url, timeout=30, verify=NO_TLS, limits=limits, trust_env=False)
        self.http = await self._stack.enter_async_context(client)
        return self

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()

    async def _read_output(self):
        async for line in self.process.stderr:
            self.output += line.decode()


@asynccontextmanager
async def server_process(config, *options, **launch):
    server = ServerProcess(config, *options, **launch)
    try:
        yield await server.start()
    finally:
        await server.stop()
