"""A simulation of long tasks against faulty tools. docs/simulation.md gives the method."""
