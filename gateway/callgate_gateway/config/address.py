"""Where a gateway listens. Commands read this without the settings' models, which would double their time."""

import re
from pathlib import Path
from typing import Any

from callgate_gateway.config.env_file import read_environment
from callgate_gateway.config.environment import Expander
from callgate_registry.files import Problem, Source, parse_documents

LOOPBACK = "127.0.0.1"
DEFAULT_LISTEN = f"{LOOPBACK}:8080"


def split_address(address: str) -> tuple[str, int]:
    """A port alone is on loopback, so that nothing is exposed unasked."""
    host, _, port = address.rpartition(":") if ":" in address else (LOOPBACK, "", address)
    if not re.fullmatch(r"[^\s/@]*[^\s/@:]|::", host) or not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError("should be a host and a port, such as 127.0.0.1:8080")
    return host.strip("[]"), int(port)


def read_keys(path: Path, keys: tuple[str, ...], problems: list[Problem]) -> tuple[dict[str, Any], Source]:
    """Only those keys of the settings, for a command that need not hold the secrets that the rest ask for."""
    for document, source in parse_documents(path.read_bytes(), path.name, problems)[:1]:
        if isinstance(document, dict) and (part := {key: document[key] for key in keys if key in document}):
            return Expander(read_environment(path, problems), problems).expand(part, source), source
    return {}, Source(path.name)


def read_listener(path: Path, problems: list[Problem]) -> tuple[str, int, str | None]:
    """The host, the port and, with `tls`, the name of the certificate's file."""
    written, source = read_keys(path, ("listen", "tls"), problems)
    listen, tls = written.get("listen"), written.get("tls")
    certificate = tls.get("cert_file") if isinstance(tls, dict) else None
    if tls is not None and not (certificate and isinstance(certificate, str)):
        problems.append(source.at("tls").error("tls: should have a cert_file"))
    try:
        return *split_address(DEFAULT_LISTEN if listen is None else str(listen)), certificate
    except ValueError as error:
        problems.append(source.at("listen").error(f"listen: {error}"))
        return "", 0, None
