"""Checking at load the files that `tls` and `auth` name."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from callgate_gateway.core.tls import BadTlsFile, TlsFiles

if TYPE_CHECKING:
    from callgate_gateway.config.deployment import Deployment


def check_tls_files(deployment: "Deployment") -> None:
    settings = deployment.settings
    if settings.tls:
        _check(deployment, settings.tls.files(deployment.folder), "tls")
    for name, upstream in settings.upstreams.items():
        if upstream.tls:
            _check(deployment, upstream.tls.files(deployment.folder), "upstreams", name, "tls")
        if upstream.auth and (problem := upstream.auth.key_file_problem(deployment.folder)):
            deployment.problems.append(deployment.source.at("upstreams", name, "auth").error(problem))


def _check(deployment: "Deployment", files: TlsFiles, *location: str) -> None:
    try:
        files.client_context() if files.ca_file else files.server_context()  # Neither loads the system's authorities.
    except BadTlsFile as fault:
        deployment.problems.append(deployment.source.at(*location).error(str(fault)))
        for path in filter(None, files):  # So that an edit which met a rotation is applied once that has ended.
            deployment.watch(path)
        return
    # Only a warning: one lapsed certificate must not keep every other upstream from being served.
    if files.cert_file and (lapse := _out_of_date(files.cert_file)):
        deployment.problems.append(
            deployment.source.at(*location).warning(f"cert_file: {files.cert_file.name} {lapse}")
        )


def _out_of_date(path: Path) -> str | None:
    from cryptography import x509  # Slow to import.

    try:
        leaf, now = x509.load_pem_x509_certificate(path.read_bytes()), datetime.now(UTC)
    except (OSError, ValueError, x509.InvalidVersion):  # OpenSSL, which has accepted it, is the more lenient.
        return None
    if now > leaf.not_valid_after_utc:
        return f"expired on {leaf.not_valid_after_utc:%Y-%m-%d at %H:%M} UTC"
    if now < leaf.not_valid_before_utc:
        return f"is not valid before {leaf.not_valid_before_utc:%Y-%m-%d at %H:%M} UTC"
    return None
