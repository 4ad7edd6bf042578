"""TLS contexts made from files that may be replaced while the gateway runs."""

import logging
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

log = logging.getLogger("callgate")


class BadTlsFile(Exception):
    """Its text starts with the name of the setting."""


class TlsFiles(NamedTuple):
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None  # Without one, the key is in `cert_file`.

    def client_context(self, *, with_system_cas: bool = False) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # So that an intermediate can be the one trusted.
        if with_system_cas or not self.ca_file:
            context.load_default_certs()
        if self.ca_file:
            _load_certificates(context, "ca_file", self.ca_file)
        return self._with_identity(context)

    def server_context(self) -> ssl.SSLContext:
        return self._with_identity(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    def stamp(self) -> list[tuple[int, ...]]:
        """Differs after any change. It follows links, which is how Kubernetes swaps a Secret's files."""
        stamps: list[tuple[int, ...]] = []
        for path in filter(None, self):
            with suppress(OSError):
                found = path.stat()
                stamps.append((found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
        return stamps

    def _with_identity(self, context: ssl.SSLContext) -> ssl.SSLContext:
        context.set_alpn_protocols(["http/1.1"])
        if not self.cert_file:
            return context
        # OpenSSL does not say which of the two files it could not read, so the certificate is tried alone first.
        _load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "cert_file", self.cert_file)
        key = f"key_file: {self.key_file.name}" if self.key_file else f"cert_file: {self.cert_file.name}"

        def refuse_password() -> NoReturn:  # Or OpenSSL would ask on the terminal.
            raise BadTlsFile(f"{key} is encrypted; give the key without a passphrase")

        try:
            context.load_cert_chain(self.cert_file, self.key_file, refuse_password)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise BadTlsFile(f"{key} is not the key of the certificate in {self.cert_file.name}") from None
            if error.reason:
                raise BadTlsFile(f"{key} cannot be used: {in_words(error)}") from None
            raise BadTlsFile(f"{key} holds no private key in PEM form") from None
        except OSError as error:
            raise BadTlsFile(f"{key} cannot be read: {error.strerror}") from None
        return context


def _load_certificates(context: ssl.SSLContext, setting: str, path: Path) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise BadTlsFile(f"{setting}: {path.name} holds no whole certificate in PEM form") from None
    except OSError as error:
        raise BadTlsFile(f"{setting}: {path.name} cannot be read: {error.strerror}") from None


def in_words(error: ssl.SSLError) -> str:
    return (getattr(error, "reason", None) or "protocol error").lower().replace("_", " ")


class ReloadingContext:
    """Gives the context of the files as they are now, or as they last were when they were sound."""

    def __init__(self, owner: str, files: TlsFiles, load: Callable[[TlsFiles], ssl.SSLContext]) -> None:
        self._owner = owner
        self._files = files
        self._load = load
        self._stamp: list[tuple[int, ...]] = []
        self._context: ssl.SSLContext | None = None

    def current(self) -> ssl.SSLContext:
        """Raises BadTlsFile only if the files have never been sound."""
        stamp = self._files.stamp()  # Before reading, so that a change made meanwhile is seen next time.
        if self._context is None:
            self._context = self._load(self._files)
        elif stamp != self._stamp:
            try:
                self._context = self._load(self._files)
                log.info("The TLS files of %s were read again", self._owner)
            except BadTlsFile as fault:
                log.warning("The earlier TLS files of %s stay in use. %s", self._owner, fault)
        self._stamp = stamp
        return self._context
