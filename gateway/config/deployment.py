"""Loading a deployment's folder."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.config.environment import Expander
from gateway.config.secrets import find_secrets
from gateway.config.settings import AuditSettings, Settings
from gateway.identity import Keyring
from gateway.policy.files import PolicyFiles
from gateway.secrets import Secrets
from tool_registry.definition import Written, parse_definitions
from tool_registry.files import Problem, Source, find_files, has_errors, parse_documents
from tool_registry.models import parse_model

STATE_FOLDER = ".callgate"

Documents = list[tuple[Any, Source]]


class InvalidDeployment(Exception):
    def __init__(self, problems: list[Problem]) -> None:
        self.problems = sorted(set(problems))
        super().__init__("\n".join(map(str, self.problems)))


@dataclass
class Deployment:
    """What the files say. `problems` holds every fault found in them; with any error it must not be served."""

    path: Path
    source: Source
    settings: Settings = field(default_factory=Settings)
    settings_sound: bool = False
    keyring: Keyring = field(default_factory=Keyring)
    secrets: Secrets = field(default_factory=Secrets)
    definitions: list[Written] = field(default_factory=list)
    faulty_tools: set[str] = field(default_factory=set)
    policy: PolicyFiles = field(default_factory=PolicyFiles)
    problems: list[Problem] = field(default_factory=list)
    version: str = ""  # A hash of every file's name and content.
    watched: list[Path] = field(default_factory=list)  # The files and folders that it was read from.
    documents: dict[str, bytes] = field(default_factory=dict)  # A hash of each upstream's OpenAPI file.
    parsed: dict[tuple[str, bytes], Documents] = field(
        default_factory=dict
    )  # So that a reload parses only what changed.

    @property
    def folder(self) -> Path:
        return self.path.parent


def load_deployment(
    path: Path, environ: Mapping[str, str] = os.environ, earlier: Deployment | None = None
) -> Deployment:
    deployment = Deployment(path.absolute(), Source(path.name), watched=[path.absolute()])
    reader = _Reader(deployment, earlier.parsed if earlier else {})
    written = _load_settings(deployment, reader, environ)
    for document, source in reader.folder(written, "tools", deployment.source):
        definitions, faulty = parse_definitions(document, source, deployment.problems)
        deployment.definitions += definitions
        deployment.faulty_tools |= faulty
    for document, source in reader.folder(written, "policies", deployment.source):
        deployment.policy.add(document, source, deployment.problems)
    for name, upstream in deployment.settings.upstreams.items():
        if upstream.openapi and "://" not in upstream.openapi:
            deployment.documents[name] = reader.note(deployment.folder / upstream.openapi)
    deployment.version = reader.digest.hexdigest()[:12]
    return deployment


def read_audit_database(path: Path, problems: list[Problem]) -> str | None:
    for document, source in parse_documents(path.read_bytes(), path.name, problems):
        if isinstance(document, dict) and (section := document.get("audit")):
            section = Expander(os.environ, problems).expand(section, source.at("audit"))
            settings = parse_model(AuditSettings, section, source.at("audit"), problems)
            return settings.database if settings else None
    return None


def _load_settings(deployment: Deployment, reader: "_Reader", environ: Mapping[str, str]) -> Mapping[str, Any]:
    problems = deployment.problems
    document, source = None, deployment.source
    for index, (later, later_source) in enumerate(reader.file(deployment.path)):
        if index:
            problems.append(later_source.error("this file takes one YAML document"))
        else:
            document, source = later, later_source
    if document is None and has_errors(problems):
        return {}
    deployment.source = source
    expander = Expander(environ, problems)
    document = expander.expand({} if document is None else document, source)
    reported = {problem.line for problem in problems}
    invalid: list[Problem] = []
    settings = parse_model(Settings, document, source, invalid)
    # An unset variable leaves its reference in place, which is rarely a valid value: say it once.
    problems += [problem for problem in invalid if problem.line not in reported or "unknown key" in problem.message]
    if settings:
        deployment.settings, deployment.settings_sound = settings, True
        deployment.secrets = find_secrets(settings, expander.used)
        for section in ("agents", "operators"):
            for name, holder in getattr(settings, section).items():
                if other := deployment.keyring.add(name, holder):
                    problems.append(source.at(section, name).error(f"{name} has the same key as {other}"))
    return document if isinstance(document, dict) else {}


class _Reader:
    def __init__(self, deployment: Deployment, parsed_earlier: Mapping[tuple[str, bytes], Documents]) -> None:
        self._deployment = deployment
        self._root = deployment.folder
        self._problems = deployment.problems
        self._parsed_earlier = parsed_earlier
        self.digest = hashlib.sha256()

    def file(self, path: Path) -> Documents:
        name = os.path.relpath(path, self._root)
        try:
            content = path.read_bytes()
        except OSError as error:
            self._problems.append(Problem(name, 0, f"cannot be read: {error.strerror}"))
            return []
        key, problems_before = (name, hashlib.sha256(content).digest()), len(self._problems)
        self.digest.update(os.fsencode(name) + key[1])
        documents = self._parsed_earlier.get(key) or parse_documents(content, name, self._problems)
        if len(self._problems) == problems_before:
            self._deployment.parsed[key] = documents
        return documents

    def note(self, path: Path) -> bytes:
        """For a file that is read elsewhere, where its faults are reported too."""
        self._deployment.watched.append(path)
        digest = b""
        with suppress(OSError), path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        self.digest.update(digest)
        return digest

    def folder(self, settings: Mapping[str, Any], key: str, source: Source) -> Iterator[tuple[Any, Source]]:
        folder = self._root / str(settings.get(key) or key)
        self._deployment.watched.append(folder)
        if not folder.exists() and folder == self._root / key:
            return
        try:
            paths = list(find_files(folder))
        except OSError as error:
            self._problems.append(source.at(key).error(f"the folder {folder.name} cannot be read: {error.strerror}"))
            return
        for path in paths:
            yield from self.file(path)
