"""Two sets of runs side by side, and whether they differ by more than noise."""
