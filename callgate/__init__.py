"""Callgate: a gateway between AI agents and their tools."""
