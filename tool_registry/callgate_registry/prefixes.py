"""An imported tool's name under its upstream's prefix."""

import re


def prefixed(prefix: str, name: str, *, repeat: bool = True) -> str:
    """Without `repeat`, `git_log` and `Git-log` under `git_` are `git_log`, and `fetch` under `fetch_` is `fetch`."""
    stem = prefix.rstrip("_-")
    if repeat or not stem:
        return prefix + name
    rest = re.sub(rf"(?i)^{re.sub('[_-]', '[_-]', stem)}([_.-]|$)", "", name)
    return prefix + rest if rest else stem
