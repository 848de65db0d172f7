"""The full comparison on a GPU: `python -m benchmarks.cuda`."""
