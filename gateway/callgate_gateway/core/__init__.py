"""What every other package is written in terms of."""
