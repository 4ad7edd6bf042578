"""Reading the audit log for people: reviewing runs, and trying policy."""
