"""nginx on loopback, ending TLS in front of a gateway as a company's ingress would."""

import asyncio
import socket
from contextlib import asynccontextmanager

from tests.support.needs import program

_SETTINGS = """
daemon off; pid nginx.pid; events {{}}
http {{
    access_log off; proxy_buffering off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate cert.pem;
        ssl_certificate_key key.pem;
        location / {{ proxy_pass {target}; }}
    }}
}}
"""


@asynccontextmanager
async def https_proxy(folder, target):
    """Yields its URL. As it is by default, nginx tells the gateway neither the public host nor the scheme."""
    nginx = program("nginx", "/usr/sbin")
    folder.mkdir()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout key.pem"
    openssl = await asyncio.create_subprocess_exec(program("openssl"), *request.split(), "-out", "cert.pem", cwd=folder)
    assert await openssl.wait() == 0
    # It inherits a socket that already listens, so no other test can take the port and nothing has to wait.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        port, handle = listener.getsockname()[1], listener.fileno()
        (folder / "nginx.conf").write_text(_SETTINGS.format(port=port, target=target))
        command = [nginx, "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
        process = await asyncio.create_subprocess_exec(*command, env={"NGINX": f"{handle};"}, pass_fds=[handle])
    try:
        yield f"https://localhost:{port}"
    finally:
        process.terminate()  # Its workers end with it.
        await process.wait()
