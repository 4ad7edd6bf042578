"""Times each feature through each way in: `python -m benchmarks.features`."""
