"""What a large catalogue of tools costs to start, list and call."""
