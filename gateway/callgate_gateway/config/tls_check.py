"""Checking at load the files that `tls` and `auth` name."""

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
