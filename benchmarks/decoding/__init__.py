"""Language models on a GPU: `python -m benchmarks.decoding`."""
