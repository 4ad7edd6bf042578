"""Trying policy without a gateway: on its tests, on one call, and on the audit log. Nothing here sends a call."""
