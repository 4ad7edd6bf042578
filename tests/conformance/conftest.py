import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import needs

HERE = Path(__file__).parent
INSTALL = "run `npm install --prefix tests/conformance`"


class Node:
    def __init__(self, path):
        self.path = path

    def command(self, program):
        return [self.path, str(HERE / "node_modules" / ".bin" / program)]

    async def run(self, *command, **env):
        """The exit status and all of the output."""
        process = await asyncio.create_subprocess_exec(
            *map(str, command), env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        try:
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
        return process.returncode, output.decode()


@pytest.fixture(scope="session")
def node():
    """Node 22 or later: from the folder NODE22_BIN, the `node` package, or PATH."""
    if not (HERE / "node_modules" / ".bin" / "conformance").exists():
        needs.missing(f"the JavaScript packages are not installed: {INSTALL}")
    for folder in (os.environ.get("NODE22_BIN", ""), str(HERE / "node_modules" / ".bin"), os.environ["PATH"]):
        if path := shutil.which("node", path=folder):
            version = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            if int(version.removeprefix("v").partition(".")[0] or 0) >= 22:
                return Node(path)
    return needs.missing(f"Node 22 is not installed: {INSTALL}, or name its folder in NODE22_BIN")
