"""callgate serve"""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gateway.cli.options import Config, Listen, config_path, read_address
from gateway.cli.output import Failure

if TYPE_CHECKING:
    from gateway.config.deployment import Deployment

log = logging.getLogger("callgate")


def serve(config: Config = None, listen: Listen = None) -> None:
    """Serve the deployment until SIGINT or SIGTERM. Any error in its files stops it from starting."""
    import uvloop

    from gateway.cli.files import print_problems, tally, without_secrets
    from gateway.config.deployment import InvalidDeployment, load_deployment
    from gateway.locks import FolderInUse
    from gateway.sqlite import NewerFormat

    deployment = load_deployment(config_path(config))
    address = listen or deployment.settings.listen
    try:
        with listening_on(address):
            uvloop.run(_serve_until_stopped(deployment, address))
    except InvalidDeployment as invalid:
        print_problems(without_secrets(invalid.problems, deployment), stderr=True)
        raise Failure(f"not started: the deployment has {tally(invalid.problems)}") from None
    except (FolderInUse, NewerFormat) as error:
        raise Failure(str(error)) from None


@contextmanager
def listening_on(address: str) -> Iterator[None]:
    """Words the failures of an address that is malformed, taken or not this machine's."""
    read_address(address)
    try:
        yield
    except OSError as error:
        if (error.errno or 0) < 0:  # The resolver's codes.
            raise Failure(f"cannot listen on {address}: the host is not known") from None
        if error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL, errno.EACCES) and not error.filename:
            raise Failure(f"cannot listen on {address}: {os.strerror(error.errno)}; try --listen") from None
        raise


async def _serve_until_stopped(deployment: "Deployment", address: str) -> None:
    from gateway import app
    from gateway.logs import configure_logging
    from gateway.signals import stop_event

    stop = stop_event()
    configure_logging(lambda: deployment.secrets.elsewhere)
    async with app.serve(deployment, address=address) as serving:
        configure_logging(lambda: serving.gateway.live.snapshot.deployment.secrets.elsewhere)
        log.info("Serving on %s", serving.url)
        await stop.wait()
        log.info("Stopping once the calls in flight have ended")
