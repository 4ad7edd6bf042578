"""Callgate's speed and memory, as ratios to rivals measured in the same run."""
