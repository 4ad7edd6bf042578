"""The private file of variables beside the settings: callgate.env for callgate.yaml."""

import io
import os
from collections.abc import Mapping
from pathlib import Path

from callgate_registry.files import Problem

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})


def env_file(config: Path) -> Path:
    return config.with_suffix(".env")


def read_environment(config: Path, problems: list[Problem], environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables that the settings can use. One that the process has wins over the file's, unless it is blank."""
    path = env_file(config)
    stored = read_variables(path, problems) if os.path.lexists(path) else {}
    return {**environ, **{name: value for name, value in stored.items() if not environ.get(name, "").strip()}}


def read_variables(path: Path, problems: list[Problem]) -> dict[str, str]:
    """Values are as written: none refers to another. A problem never quotes the file."""
    from dotenv.parser import parse_stream

    try:
        text = path.read_bytes().decode()
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "save it as UTF-8"
        problems.append(Problem(path.name, 0, f"cannot be read: {cause}"))
        return {}
    variables = {}
    for name, value, original, failed in parse_stream(io.StringIO(text)):
        if failed or (name and value is None):
            blank_lines = original.string.removesuffix(original.string.lstrip()).count("\n")
            problems.append(Problem(path.name, original.line + blank_lines, 'should be NAME=value or NAME="value"'))
        elif name and value is not None:
            variables[name] = value
    return variables


def assignment(name: str, value: str) -> str:
    return f'{name}="{value.translate(_ESCAPES)}"\n'
