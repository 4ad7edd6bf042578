"""Measuring agents: running a suite of tasks, and the figures for any set of runs."""
