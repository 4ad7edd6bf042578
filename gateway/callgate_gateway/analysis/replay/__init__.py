"""Putting a recorded run through the files as they are now."""
