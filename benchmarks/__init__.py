"""Measures evenfeed beside its peers: `python -m benchmarks`."""
