"""The harder mix: tools with state, faults that retries cannot mend, and tasks that may have to be rolled back."""
