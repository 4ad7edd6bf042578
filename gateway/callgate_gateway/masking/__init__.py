"""Hiding values in what a tool answers."""
