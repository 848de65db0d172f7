"""Calls whose sizes keep changing: `python -m benchmarks.sizes`."""
