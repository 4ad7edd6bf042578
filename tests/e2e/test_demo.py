import json
import re
import signal
import socket
import subprocess

import httpx
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from callgate_gateway.cli import main
from tests.support.commands import environment, process, read_until
from tests.support.console import submit
from tests.support.needs import program
from tests.support.waiting import until


def paste(shown, pattern):
    [line] = re.findall(pattern, shown, re.MULTILINE)
    return subprocess.run(line, shell=True, env=environment(), capture_output=True, text=True, check=True).stdout


async def follow_the_link_to_the_console(shown):
    [link] = re.findall(r"^http.*/console/enter.*", shown, re.MULTILINE)
    async with httpx.AsyncClient(base_url=link.partition("/console")[0], follow_redirects=True, trust_env=False) as web:
        assert "1 call waiting for approval" in (await web.get(link)).text
        assert "Going in circles" in (await web.get("/console/run?agent=analyst&run=weekly-report")).text
        assert "The rollback is complete" in (await web.get("/console/run?agent=analyst&run=hurry-two-orders")).text
        approve = re.search(r'formaction="(.*?)"', (await web.get("/console/approvals")).text)[1]
        await submit(web, approve)

        async def refunded():
            return "approved by admin" in (await web.get("/console/run?agent=analyst&run=refund-order-1077")).text

        await until(refunded)


async def test_the_demo_stays_up_on_a_free_port_and_what_it_prints_works_when_pasted(tmp_path):
    program("curl")
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        process("demo", "--listen", f"127.0.0.1:{taken.getsockname()[1]}", env={"TMPDIR": str(tmp_path)}) as demo,
    ):
        shown = read_until(demo.stdout, "Serving until")
        for words in (
            "is taken",
            "note",
            "example",
            "denied",
            "approval_required",
            "http_503",
            "circuit_open",
            "loop_detected",
            "invalid_output",
            "gate_rollback",
        ):
            assert words in shown
        [config] = tmp_path.glob("*/callgate.yaml")
        assert "SALES_URL" not in config.read_text()  # An edit must not reload it with another address.
        assert json.loads(paste(shown, r"^curl .*"))["result"]["total"] > 0

        server = json.loads(re.search(r"^\{$.*^\}$", shown, re.MULTILINE | re.DOTALL)[0])["mcpServers"]["callgate"]
        async with (
            httpx2.AsyncClient(headers=server["headers"]) as http,
            Client(streamable_http_client(server["url"], http_client=http)) as client,
        ):
            assert "export_customers" not in [tool.name for tool in (await client.list_tools()).tools]
            refund = {"order_id": 1043, "amount": 25}
            waiting = (await client.call_tool("refund", refund)).meta["dev.callgate/error"]["approval_id"]
            assert waiting in paste(shown, r"^.* approvals list$")
            paste(shown.replace("approvals list", f"approvals approve {waiting}"), r"^env .*")
            refunded = await client.call_tool("refund", refund)
            assert refunded.structured_content["refunded"] == 25

        last_call = paste(shown, r"^.* audit list .*").splitlines()[-1].split()
        assert last_call[3:6] == ["refund", "irreversible", "success"]
        await follow_the_link_to_the_console(shown)
        demo.send_signal(signal.SIGINT)
        assert (demo.wait(), demo.stderr.read()) == (0, "")
    assert not list(tmp_path.iterdir())


def test_the_demo_fails_when_a_step_does_not_go_as_narrated(internals, monkeypatch, capsys):
    internals.spare_the_demo_its_outage()
    monkeypatch.setattr("logging.root.handlers", [])
    with pytest.raises(SystemExit) as ended:
        main(["demo", "--once", "--listen", "127.0.0.1:0"])
    assert ended.value.code == 1
    assert "did not go as narrated: expected that the third attempt would succeed" in capsys.readouterr().err
