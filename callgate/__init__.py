"""Callgate: a gateway between AI agents and their tools."""

from callgate._client import AsyncClient, Client
from callgate._types import Answer, Rollback, Step

__all__ = ["Answer", "AsyncClient", "Client", "Rollback", "Step"]
