"""Which files in the folders of tools and policies are loaded. One that was meant to be is never silently left out."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from callgate_registry.files import SUFFIXES, parse_documents

_BACKUP = re.compile(r"(?i)#.*#|.*(~|\.(bak|backup|old|orig|rej|save|sw[a-p]|te?mp)(\.?\d+)?|___jb_\w+___)")
_DOC_OR_PROGRAM = re.compile(
    r"(?i)readme|licen[cs]e|notice|changelog|(code)?owners|authors|todo|makefile|thumbs\.db|desktop\.ini"
    r"|.*\.(md|markdown|rst|adoc|txt|html|pdf|png|jpe?g|gif|svg|pyc?|[cm]?js|ts|sh)"
)
_PROSE = (".md", ".markdown", ".rst", ".adoc")
_DEFINES = re.compile(rb"""(?m)(^[ \t-]*|[{,]\s*)["']?(rules|limits|masks|pauses|upstream|input_schema)["']?:""")

Signature = list[tuple[Path, int, int, int]]


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every entry at any depth, but for backups and hidden ones: editors and ConfigMaps keep copies in those."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and path.resolve() not in above:
            yield from walk(path, above)
        elif not _BACKUP.fullmatch(path.name):
            yield path


def signature_of(*watched: Path) -> Signature:
    """Changes when any of these files, or any file in these folders, does."""
    signature = []
    for each in watched:
        with suppress(OSError):
            for path in walk(each) if each.is_dir() else [each]:
                found = path.stat(follow_symlinks=path.exists())
                signature.append((path, found.st_ino, found.st_size, found.st_ctime_ns))
    return signature


def is_data(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def why_not_loaded(path: Path) -> str | None:
    """For an entry that is not data. None if nobody would expect it to be loaded. Raises OSError."""
    if path.is_symlink() and not path.is_file():
        return f"it is a link to {path.readlink()}, which {'is no file' if path.exists() else 'does not exist'}"
    if not path.is_file():
        return "it is not a regular file"
    misnamed = any(suffix.lower() in SUFFIXES for suffix in path.suffixes)
    saved_as_text = path.suffix.lower() == ".txt" and _DEFINES.search(path.read_bytes())
    if _DOC_OR_PROGRAM.fullmatch(path.name) and not misnamed and not saved_as_text and not _is_a_policy(path):
        return None
    return f"end its name with one of {', '.join(SUFFIXES)}, or start it with a dot to leave it out"


def _is_a_policy(doc: Path) -> bool:
    """As a whole, so not one that quotes a policy."""
    if doc.suffix.lower() not in _PROSE or doc.stem.lower() == "readme":
        return False
    return any(
        isinstance(entries := document.get(section), list) and any(isinstance(entry, dict) for entry in entries)
        for document, _ in parse_documents(doc.read_bytes(), "policy.yaml", [])
        if isinstance(document, dict)
        for section in ("rules", "limits", "masks", "pauses")
    )
