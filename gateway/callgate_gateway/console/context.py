"""What a page's handler is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, Generic, TypeVar

from callgate_gateway.api.operations import Operations
from callgate_gateway.api.requests import malformed
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.auth.identity import Operator
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.runs.approvals import Listed

T = TypeVar("T")

MAX_FIELD_CHARS = 2000


class Page:
    def __init__(self, template: str, status: int = 200, /, **values: Any) -> None:
        self.template = template
        self.status = status
        self.values = values
        self.headers: Mapping[str, str] = {}  # In place of the usual ones.


@dataclass(frozen=True)
class Sheet(Generic[T]):
    """One page of a long list."""

    items: Sequence[T]
    number: int
    pages: int
    total: int


@dataclass(frozen=True)
class Context:
    gateway: Gateway
    operator: Operator
    fields: Mapping[str, str]  # From the path, and the query or the form.
    approvals: list[Listed]  # The open ones, which every page counts. A form is handled without them.

    @property
    def operations(self) -> Operations:
        return Operations(self.gateway, self.operator)

    def exact(self, name: str) -> str:
        value = self.fields.get(name, "")
        if len(value) > MAX_FIELD_CHARS or "\0" in value:
            message = f"The {name} should be text of up to {MAX_FIELD_CHARS:,} characters."
            raise malformed(message, "Go back and correct it.")
        return value

    def typed(self, name: str) -> str | None:
        """Without the spaces that come with pasting, or the returns that a browser adds."""
        return self.exact(name).replace("\r\n", "\n").strip() or None

    @property
    def reason(self) -> str | None:
        """Of any length, since the operation's own refusal says by how much it is too long."""
        return self.fields.get("reason", "").replace("\r\n", "\n").strip() or None

    def sheet(self, items: Sequence[T], size: int) -> Sheet[T]:
        asked, pages = self.exact("page"), max(1, ceil(len(items) / size))
        number = min(max(1, int(asked)), pages) if asked.isdecimal() else 1
        return Sheet(items[(number - 1) * size : number * size], number, pages, len(items))

    async def read(self, query: Callable[[AuditReader], T]) -> T:
        return await self.gateway.review_audit(query)

    async def read_if_possible(self, query: Callable[[AuditReader], T]) -> T | None:
        """For a page that is still of use without the log."""
        try:
            return await self.read(query)
        except Unavailable:
            return None
