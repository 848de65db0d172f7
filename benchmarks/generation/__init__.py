"""The generation engine on a GPU: `python -m benchmarks.generation`."""
