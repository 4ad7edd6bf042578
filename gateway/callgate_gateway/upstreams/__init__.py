"""The ways to reach a tool. Each attempt reports whether it was not sent, answered, or unknown."""
