"""What differs between two versions of a deployment's files, with no secret in it.

Files are compared as they are written, so `${NAME}` stays a name and no variable's value is involved.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from itertools import islice
from typing import Any

import msgspec

from callgate_gateway.auth.identity import Operator
from callgate_gateway.config.deployment import Deployment
from callgate_gateway.core.secret_names import is_secret_name

Outline = dict[str, Any]  # By file. It is safe to store.

MAX_EDITS = 200
_MAX_VALUE_BYTES = 4000
# Where people write credentials, under names that may not say so.
_PRIVATE = {"key", "key_sha256", "token_key", "secret", "auth", "headers", "query", "env", "command", "args", "set"}
_PRIVATE |= {"url", "openapi", "proxy", "database", "jwks", "jwks_url", "redact", "claims", "examples", "default"}
_PRIVATE |= {"redact_patterns"}  # A pattern may spell out the secret that it is there to hide.
_HIDDEN = re.compile(r"\[hidden [0-9a-f]+\]")
_VARIABLE = re.compile(r"\$\{\w+\}")


def outline(deployment: Deployment) -> Outline:
    files: Outline = {}
    for (name, _), documents in deployment.parsed.items():
        contents = [document for document, _ in documents]
        files[name] = _outline(contents[0] if len(contents) == 1 else contents, private=False)
    # A variable can change a key, and leave the files as they were.
    files["keys"] = {
        f"{'operator' if isinstance(holder, Operator) else 'agent'} {holder.name}": _hidden(sorted(hashes))
        for holder, hashes in deployment.keyring.holders().items()
    }
    files["OpenAPI documents"] = {name: digest.hex()[:12] for name, digest in deployment.documents.items()}
    return dict(deployment.secrets.elsewhere.value(files))


def edits(before: Outline, after: Outline) -> dict[str, Any]:
    """As an event holds them."""
    # The settings already say who was added or removed.
    found = (each for each in _differences((), before, after) if each[0][0] != "keys" or each[1] == "changed")
    listed = [
        {"file": path[0], "at": ".".join(path[1:]), "change": change, "before": _shown(old), "after": _shown(new)}
        for path, change, old, new in islice(found, MAX_EDITS)
    ]
    return {"edits": listed, "more_edits": sum(1 for _ in found)}


def _outline(value: Any, *, private: bool) -> Any:
    if isinstance(value, dict):
        members = {str(key): _outline(item, private=private or _is_private(str(key))) for key, item in value.items()}
        return value if members == value else members  # Most of a large file hides nothing, and is held once.
    if private:
        return value if isinstance(value, str) and _VARIABLE.fullmatch(value) else _hidden(value)
    if isinstance(value, list):
        items = [_outline(item, private=False) for item in value]
        # By name, so that a new rule is one edit and does not move all that follow it.
        names = [item.get("id") or item.get("name") if isinstance(item, dict) else None for item in items]
        is_named = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
        return dict(zip(names, items, strict=True)) if is_named and items else items
    return value if isinstance(value, str | int | float | None) else str(value)


@lru_cache(maxsize=4096)
def _is_private(name: str) -> bool:
    return name in _PRIVATE or is_secret_name(name)


def _hidden(value: Any) -> str:
    """Enough of a hash to notice a change, and too little to confirm a guess."""
    return f"[hidden {sha256(repr(value).encode()).hexdigest()[:4]}]"


def _differences(path: tuple[str, ...], old: Any, new: Any) -> Iterator[tuple[tuple[str, ...], str, Any, Any]]:
    if old == new:
        return
    if not all(isinstance(side, dict) or side == [] for side in (old, new)):
        yield path, "changed", old, new
        return
    old, new = dict(old), dict(new)
    for key in old | new:
        if key in old and key in new:
            yield from _differences((*path, key), old[key], new[key])
        else:
            yield (*path, key), "added" if key in new else "removed", old.get(key), new.get(key)


def _shown(value: Any) -> Any:
    """A long value is left out whole, since a cut could leave half of a secret that redaction would not know."""
    text = _HIDDEN.sub("[hidden]", msgspec.json.encode(value).decode())
    return msgspec.json.decode(text) if len(text) <= _MAX_VALUE_BYTES else f"[{len(text):,} characters]"
