"""Callgate: a gateway between AI agents and their tools."""

from callgate._client import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
