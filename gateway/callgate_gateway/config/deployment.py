"""Loading a deployment's folder."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from callgate_gateway.auth.identity import Keyring
from callgate_gateway.config.env_file import env_file, read_environment
from callgate_gateway.config.environment import Expander
from callgate_gateway.config.folders import Signature, is_data, signature_of, walk, why_not_loaded
from callgate_gateway.config.retention import SHORT_SECONDS
from callgate_gateway.config.secrets import find_secrets
from callgate_gateway.config.settings import Settings
from callgate_gateway.config.state_location import State, state_folder
from callgate_gateway.config.tls_check import check_tls_files
from callgate_gateway.core.secrets import Secrets
from callgate_gateway.policy.files import PolicyFiles
from callgate_registry.definition import Written, parse_definitions
from callgate_registry.files import Problem, Source, has_errors, parse_documents
from callgate_registry.models import format_duration, parse_model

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
    # The settings as far as they could be read, for what must take effect even when they are faulty.
    settings_text: bytes = field(default=b"", repr=False)
    written: dict[str, Any] = field(default_factory=dict, repr=False)
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)  # With the environment file's variables.
    keyring: Keyring = field(default_factory=Keyring)
    secrets: Secrets = field(default_factory=Secrets)
    definitions: list[Written] = field(default_factory=list)
    schemas: list[tuple[dict[str, Any], Source]] = field(default_factory=list)  # Every hand-written one.
    faulty_tools: set[str] = field(default_factory=set)
    policy: PolicyFiles = field(default_factory=PolicyFiles)
    problems: list[Problem] = field(default_factory=list)
    version: str = ""  # A hash of every file's name and content.
    watched: list[Path] = field(default_factory=list)  # The files and folders that it was read from.
    signature: Signature = field(default_factory=list)  # Theirs, from just before each was read.
    documents: dict[str, bytes] = field(default_factory=dict)  # A hash of each upstream's OpenAPI file.
    parsed: dict[tuple[str, bytes], Documents] = field(default_factory=dict)  # A reload parses only what changed.
    opens: State | None = None  # If that was settled before the files were read.

    @property
    def folder(self) -> Path:
        return self.path.parent

    def watch(self, path: Path) -> None:
        self.watched.append(path)
        self.signature += signature_of(path)

    def state(self, *, leave_earlier: bool = False) -> State:
        """What a start would open now."""
        return State(self.path, state_folder(self.path, self.settings.state_dir), self.settings.store, leave_earlier)


def load_deployment(
    path: Path, environ: Mapping[str, str] = os.environ, earlier: Deployment | None = None
) -> Deployment:
    deployment = Deployment(path.absolute(), Source(path.name))
    deployment.watch(deployment.path)
    reader = _Reader(deployment, earlier.parsed if earlier else {})
    reader.note(env_file(deployment.path))
    deployment.environ = read_environment(deployment.path, deployment.problems, environ)
    _load_settings(deployment, reader)
    for document, source in chain.from_iterable(map(reader.file, reader.folder("tools"))):
        definitions, faulty = parse_definitions(document, source, deployment.problems, deployment.schemas)
        deployment.definitions += definitions
        deployment.faulty_tools |= faulty
    _check_undo_key(deployment)
    for file in reader.folder("policies"):
        _load_policy(deployment, reader, file)
    for name, upstream in deployment.settings.upstreams.items():
        if upstream.openapi and "://" not in upstream.openapi:
            deployment.documents[name] = reader.note(deployment.folder / upstream.openapi)
    deployment.version = reader.digest.hexdigest()[:12]
    return deployment


def _check_undo_key(deployment: Deployment) -> None:
    """One agent's key must not be all that opens its snapshots on other replicas: it may be replaced, or not exist."""
    settings = deployment.settings
    if not settings.store or settings.token_key or deployment.keyring.admin_hashes():
        return
    is_keyless = settings.jwt or not all(map(deployment.keyring.hashes_of, settings.agents))
    if name := next((each.definition.name for each in deployment.definitions if each.definition.undo), None):
        need = f"replicas need token_key, or an admin with a key, to encrypt what undoes {name}"
        at = deployment.source.at("store")
        deployment.problems.append(at.error(need) if is_keyless else at.warning(f"{need} past a change of keys"))


def _load_policy(deployment: Deployment, reader: "_Reader", path: Path) -> None:
    problems, problems_before = deployment.problems, len(deployment.problems)
    documents = reader.file(path)
    for document, source in documents:
        deployment.policy.add(document, source, problems)
    # What an interrupted write leaves must not pass for a decision to drop every rule.
    if len(problems) == problems_before and not any(
        isinstance(section, list) for document, _ in documents for section in document.values()
    ):
        problems.append(Problem(reader.name(path), 0, "is empty; if that is meant, write `rules: []` or delete it"))


def _load_settings(deployment: Deployment, reader: "_Reader") -> None:
    problems = deployment.problems
    (document, source), *others = reader.file(deployment.path) or [(None, deployment.source)]
    problems += [other.error("this file takes one YAML document") for _, other in others]
    if document is None and has_errors(problems):
        return
    deployment.source = source
    expander = Expander(deployment.environ, problems)
    document = expander.expand({} if document is None else document, source)
    reported = {problem.line for problem in problems}
    invalid: list[Problem] = []
    settings = parse_model(Settings, document, source, invalid)
    # An unset variable leaves its reference in place, which is rarely a valid value: say it once.
    problems += [problem for problem in invalid if problem.line not in reported or "unknown key" in problem.message]
    if settings:
        deployment.settings, deployment.settings_sound = settings, True
        deployment.secrets = find_secrets(settings, expander.used)
        check_tls_files(deployment)
        if (retention := settings.audit.retention) and retention < SHORT_SECONDS:
            doubt = f"audit.retention is under a day: records are deleted after {format_duration(retention)}"
            problems.append(source.at("audit", "retention").warning(doubt))
        for section in ("agents", "operators"):
            for name, holder in getattr(settings, section).items():
                if other := deployment.keyring.add(name, holder):
                    problems.append(source.at(section, name).error(f"{name} has the same key as {other}"))
    deployment.written = document if isinstance(document, dict) else {}


class _Reader:
    def __init__(self, deployment: Deployment, parsed_earlier: Mapping[tuple[str, bytes], Documents]) -> None:
        self._deployment = deployment
        self._root = deployment.folder
        self._problems = deployment.problems
        self._parsed_earlier = parsed_earlier
        self.digest = hashlib.sha256()

    def name(self, path: Path) -> str:
        return os.path.relpath(path, self._root)

    def file(self, path: Path) -> Documents:
        name = self.name(path)
        try:
            content = path.read_bytes()
        except OSError as error:
            self._problems.append(Problem(name, 0, f"cannot be read: {error.strerror}"))
            return []
        if path == self._deployment.path:
            self._deployment.settings_text = content
        key, problems_before = (name, hashlib.sha256(content).digest()), len(self._problems)
        self.digest.update(os.fsencode(name) + key[1])
        documents = self._parsed_earlier.get(key) or parse_documents(content, name, self._problems)
        if len(self._problems) == problems_before:
            self._deployment.parsed[key] = documents
        return documents

    def note(self, path: Path) -> bytes:
        """For a file that is read elsewhere, where its faults are reported too."""
        self._deployment.watch(path)
        digest = b""
        with suppress(OSError), path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        self.digest.update(digest)
        return digest

    def folder(self, key: str) -> Iterator[Path]:
        folder = self._root / str(self._deployment.written.get(key) or key)
        self._deployment.watch(folder)
        if not os.path.lexists(folder) and folder == self._root / key:
            return
        try:
            for path in walk(folder):
                if is_data(path):
                    yield path
                elif cause := why_not_loaded(path):
                    self._problems.append(Problem(self.name(path), 0, f"is not loaded: {cause}"))
        except OSError as error:
            source = self._deployment.source.at(key)
            self._problems.append(source.error(f"the folder {folder.name} cannot be read: {error.strerror}"))
