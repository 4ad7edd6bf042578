"""Which certificates a command takes to be its gateway's."""

import os
import ssl
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from callgate_gateway.cli.output import Failure
from callgate_gateway.core.tls import BadTlsFile, ReloadingContext, TlsFiles

CA_VARIABLE = "CALLGATE_CA_FILE"


def trust(own_certificate: Path | None) -> ssl.SSLContext:
    """`own_certificate` is the listener's, if the gateway's address came from its settings."""
    try:
        if own_certificate:
            return _Reloading(own_certificate, pinned=True)
        if ca_file := os.environ.get(CA_VARIABLE):
            return _Reloading(Path(ca_file), pinned=False)
    except BadTlsFile as fault:
        raise Failure(str(fault).replace("ca_file", CA_VARIABLE, 1)) from None
    return TlsFiles().client_context()


def name_in(certificate: Path, host: str) -> str:
    """A name under which other programs will accept the certificate: `host` if it can be."""
    try:
        names = _leaf(certificate).extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (BadTlsFile, x509.ExtensionNotFound):
        return host
    hosts = [*names.get_values_for_type(x509.DNSName), *map(str, names.get_values_for_type(x509.IPAddress))]
    return next((each for each in (host, "localhost", *hosts) if each in hosts and "*" not in each), host)


def _leaf(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        raise BadTlsFile(f"the gateway's certificate, {path.name}, cannot be read; set CALLGATE_URL") from None


def _pinned(files: TlsFiles) -> ssl.SSLContext:
    """That very certificate, whatever its names: it is seldom for the address that the gateway listens on."""
    assert files.ca_file
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=_leaf(files.ca_file).public_bytes(Encoding.DER))
    return context


class _Reloading(ssl.SSLContext):
    """httpx takes one context for good, and the stdio bridge may outlive a certificate."""

    def __new__(cls, *_: Any, **__: Any) -> "_Reloading":
        return super().__new__(cls, ssl.PROTOCOL_TLS_CLIENT)

    def __init__(self, path: Path, *, pinned: bool) -> None:
        load = _pinned if pinned else lambda files: files.client_context(with_system_cas=True)
        self._latest = ReloadingContext("the gateway", TlsFiles(path), load)
        self._latest.current()

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        return self._latest.current().wrap_bio(*args, **options)

    def wrap_socket(self, *args: Any, **options: Any) -> ssl.SSLSocket:
        return self._latest.current().wrap_socket(*args, **options)
