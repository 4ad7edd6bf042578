"""The files that a document refers to. Each is in the document's folder or below it, on disk or at its origin."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, urljoin

MAX_FILES = 10_000
MAX_TOTAL_BYTES = 64 * 1024 * 1024

_ABSOLUTE = re.compile(r"/|[A-Za-z][A-Za-z0-9+.-]*:")
_DATA = ("const", "default", "enum", "example")
# What a server or a file system may take for a separator, or decode a second time.
_AMBIGUOUS = re.compile(r"[\\;?\x00-\x1f\x7f]|%[0-9A-Fa-f]{2}")


class NoFile(Exception):
    """Why a reference leads nowhere. The text completes "the reference ..."."""


@dataclass(frozen=True)
class Folder:
    address: str  # Of the document itself: a file: or http(s): URL with no query.
    read: Callable[[str], bytes]  # Takes a name that `name_of` gave. Raises NoFile.

    def name_of(self, reference: str, identity: str | None) -> str:
        """The file's path from the folder, or "" for the document. `identity` is the document's `$self`."""
        try:
            bases = [urljoin(self.address, identity or ""), self.address]
            address = urljoin(bases[0], reference)
        except ValueError:
            raise NoFile("is not a URL") from None
        if unquote(address) in map(unquote, bases):
            return ""
        if not (_ABSOLUTE.match(reference) and address.startswith("file:")):
            for folder in (base.rpartition("/")[0] + "/" for base in bases):
                name = unquote(address.removeprefix(folder))
                is_plain = not _AMBIGUOUS.search(name) and {"", ".", ".."}.isdisjoint(name.split("/"))
                if address.startswith(folder) and is_plain:
                    return name
        raise NoFile("is outside the document's folder, and nothing else is fetched")


def rebase(content: Any, name: str) -> None:
    """Rewrites the references of the file `name` as the document itself would write them."""
    own = quote(name)
    for value in list(objects_of(content)):
        if isinstance(reference := value.get("$ref"), str):
            value["$ref"] = _rebased(reference, own)
        if isinstance(tagging := value.get("discriminator"), dict) and isinstance(tagging.get("mapping"), dict):
            mapping = {tag: str(target) for tag, target in tagging["mapping"].items()}
            mapping = {tag: each if is_schema_name(each) else _rebased(each, own) for tag, each in mapping.items()}
            value["discriminator"] = tagging | {"mapping": mapping}


def is_schema_name(target: str) -> bool:
    """A discriminator's mapping holds names of schemas as well as references."""
    return not re.search(r"[#/]|\.(?:ya?ml|json)$", target)


def _rebased(reference: str, own: str) -> str:
    if _ABSOLUTE.match(reference):
        return reference
    file, mark, pointer = reference.partition("#")
    return (posixpath.normpath(posixpath.join(posixpath.dirname(own), file)) if file else own) + mark + pointer


def objects_of(content: Any) -> Iterator[dict[str, Any]]:
    """Each object of a file once, but for those in a schema's examples and other data."""
    waiting, seen = [content], set()
    while waiting:
        value = waiting.pop()
        if not isinstance(value, dict | list) or id(value) in seen:  # A YAML alias is one object in several places.
            continue
        seen.add(id(value))
        if isinstance(value, list):
            waiting += value
            continue
        is_schema = isinstance(value.get("type"), str | list)
        waiting += (each for key, each in value.items() if not (is_schema and key in _DATA))
        yield value
