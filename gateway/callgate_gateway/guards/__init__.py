"""Checks that depend on what has happened before. Each is a pure function of stored state."""
