"""The `tls` and `proxy` keys of callgate.yaml."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from callgate_gateway.core.proxies import parse_proxy
from callgate_gateway.core.tls import TlsFiles
from callgate_registry.models import FileModel

FileName = Annotated[str, Field(pattern=r"^[^\x00\n]+$")]


def _proxy(value: Any) -> Any:
    if value is False or (isinstance(value, str) and value.lower() in ("false", "no", "off", "none", "")):
        return False
    if not isinstance(value, str) or value.lower() in ("true", "yes", "on") or not parse_proxy(value):
        raise ValueError("should be false, or a URL such as http://user:password@egress:3128; SOCKS is not supported")
    return value


Proxy = Annotated[str | Literal[False], PlainValidator(_proxy), WithJsonSchema({"type": ["string", "boolean"]})]


def _files(folder: Path, *names: str | None) -> TlsFiles:
    return TlsFiles(*(folder / name if name else None for name in names))


class ListenerTls(FileModel):
    cert_file: FileName
    """The gateway's certificate in PEM form, followed by any intermediates. It is read again when it changes."""
    key_file: FileName | None = None
    """Its private key, with no passphrase. By default it is in `cert_file`."""

    def files(self, folder: Path) -> TlsFiles:
        return _files(folder, None, self.cert_file, self.key_file)


class UpstreamTls(FileModel):
    ca_file: FileName | None = None
    """The certificate authorities to trust for this upstream, in place of the system's. It must also hold the authority
    of an `https://` proxy."""
    cert_file: FileName | None = None
    """A client certificate in PEM form, followed by any intermediates."""
    key_file: FileName | None = None
    """Its private key, with no passphrase. By default it is in `cert_file`."""

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self

    def files(self, folder: Path) -> TlsFiles:
        return _files(folder, self.ca_file, self.cert_file, self.key_file)
