"""A deployment's files: their settings, and loading them all with every fault reported."""
