"""Benchmarks, each beside its peers. Run one with `python -m benchmarks.<name>`."""
