"""Autotuning: call recording, config sweeps, and kernel compilation without a GPU."""
