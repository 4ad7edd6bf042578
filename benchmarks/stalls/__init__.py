"""Whether one agent's heavy input makes another agent wait."""
