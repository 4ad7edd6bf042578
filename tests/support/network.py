"""Certificates, a TLS server and a real proxy program, all on loopback."""

import asyncio
import os
import socket
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress

import trustme

from tests.support.gateway import unused_port
from tests.support.needs import program
from tests.support.waiting import until

CREATED = (
    b'HTTP/1.1 201 Created\r\nContent-Type: application/json\r\nConnection: close\r\nContent-Length: 9\r\n\r\n{"id": 1}'
)


def set_proxy_variables(monkeypatch, **variables):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self.ca, self.folder, self.file = trustme.CA(), folder, str(folder / "ca.pem")
        self.ca.cert_pem.write_to_path(self.file)

    def issue(self, stem, *names, **options):
        """Writes a certificate and its key, and gives the settings that name them."""
        issued = self.ca.issue_cert(*names or ["127.0.0.1"], **options)
        files = {"cert_file": str(self.folder / f"{stem}.pem"), "key_file": str(self.folder / f"{stem}.key")}
        issued.cert_chain_pems[0].write_to_path(files["cert_file"])
        issued.private_key_pem.write_to_path(files["key_file"])
        return files

    def server_context(self, *names, mutual=False, **options):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ca.issue_cert(*names or ["127.0.0.1"], **options).configure_cert(context)
        if mutual:
            self.ca.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def client_context(self):
        return ssl.create_default_context(cafile=self.file)


@asynccontextmanager
async def raw_server(context=None, reply=CREATED):
    """Yields its port and the heads of the requests that it has read."""
    heads = []

    async def serve(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            heads.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(reply)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context) as server:
        yield server.sockets[0].getsockname()[1], heads


@asynccontextmanager
async def relay(port, context=None):
    """Passes connections on to a port, ending TLS if it has a context. Yields its own port."""

    async def copy(reader, writer):
        with suppress(OSError, RuntimeError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context) as server:
        yield server.sockets[0].getsockname()[1]


@asynccontextmanager
async def tinyproxy(folder, *lines):
    """Yields its port."""
    port, config = unused_port(), folder / f"tinyproxy-{os.urandom(4).hex()}.conf"
    config.write_text("\n".join([f"Port {port}", "Listen 127.0.0.1", "Timeout 60", *lines, ""]))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [program("tinyproxy"), "-d", "-c", config]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            await until(listens)
            yield port
        finally:
            process.kill()
