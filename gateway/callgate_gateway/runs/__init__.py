"""Runs: what the gateway remembers of a task, so that the task can outlive its agent's context."""
