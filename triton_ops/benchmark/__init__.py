"""Accuracy checks, timing and baselines, for the `triton-ops` command and for benchmarks/."""
