"""Shared jit functions for building kernels: tiles, rows, reductions and casts."""
