"""Wording that the gateway shares with commands, which must not wait for the server's modules to load."""


def shorten(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def halt_subject(scope: str, name: str | None, agent: str | None) -> str:
    return "everything" if scope == "all" else f"the {scope} {name}{f' of {agent}' if agent else ''}"
