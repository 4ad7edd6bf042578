"""What an MCP server offers besides tools, as entries that are called the way tools are."""

from dataclasses import dataclass
from typing import Literal

from callgate_registry.tool import Tool

READ = "resources/read"
SUBSCRIBE = "resources/subscribe"
GET_PROMPT = "prompts/get"
COMPLETE = "completion/complete"
METHODS = (READ, SUBSCRIBE, GET_PROMPT, COMPLETE)

Kind = Literal["resources", "prompts"]  # The key of a rule that grants it.


@dataclass(frozen=True, eq=False)
class Offering(Tool):
    """One prompt, or all of an upstream's resources that policy treats alike.

    Its name is its method and then its upstream or prompt, as in `resources/read:docs`. No tool can have such a name.
    """

    method: str = READ
    kind: Kind = "resources"
    governed_as: str = ""  # The name of the read or prompt that a subscription or completion is for; else its own.
    named_by: frozenset[str] = frozenset()  # The ids of the rules and limits whose patterns match it.
    pinned: bytes | None = None  # The digest of a prompt's definition, if no other may be used.

    @property
    def is_incidental(self) -> bool:
        """Whether a client asks for it by itself, as it does a completion at each keystroke."""
        return self.method in (SUBSCRIBE, COMPLETE)


def method_of(name: str) -> str | None:
    """Of an offering's name, as in an audit record. None for a tool's."""
    method = name.partition(":")[0]
    return method if method in METHODS else None
