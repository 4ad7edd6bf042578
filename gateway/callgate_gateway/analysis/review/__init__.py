"""Making sense of runs. It only reads the audit log."""
