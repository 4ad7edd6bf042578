"""Keeping calls alive through passing failures, without making an outage worse."""
