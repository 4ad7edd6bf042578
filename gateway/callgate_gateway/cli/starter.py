"""The files that every new deployment has, and writing several files as one change."""

import errno
import json
import os
import secrets
import stat
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

from callgate_gateway.config.file_schemas import MODELS, file_schema


def starter_files(config: Path) -> dict[Path, str]:
    """The schemas for editors. Raises FileExistsError if any place that a deployment needs is in use."""
    folders = (config.parent / "tools", config.parent / "policies")
    files = {_schema_path(config, kind): json.dumps(file_schema(kind), indent=2) + "\n" for kind in MODELS}
    for path in (config, *folders, *files):
        empty_folder = path in folders and path.is_dir() and not any(path.iterdir())
        if os.path.lexists(path) and not empty_folder:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    return files


def schema_comment(config: Path, path: Path, kind: str) -> str:
    """The first line of the file at `path`, which tells an editor where its schema is."""
    return f"# yaml-language-server: $schema={os.path.relpath(_schema_path(config, kind), path.parent)}\n"


def _schema_path(config: Path, kind: str) -> Path:
    return config.parent / "schemas" / f"callgate-{kind}.json"


def write_files(files: Mapping[Path, str], private: Collection[Path] = ()) -> None:
    """Each is written under a hidden name, and none takes its place until all are. Links and modes are kept."""
    with ExitStack() as undo:
        drafts = {}
        for path, text in files.items():
            target = path.resolve()
            if target.exists() and not os.access(target, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
            for folder in reversed(target.parents):
                if not folder.exists():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            draft = drafts[target] = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
            draft.touch(0o600 if path in private or target.exists() else 0o666, exist_ok=False)
            undo.callback(draft.unlink, missing_ok=True)
            draft.write_bytes(text.encode())
            if target.exists() and path not in private:
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
        for target, draft in drafts.items():
            draft.replace(target)
        undo.pop_all()
