"""Patches an existing model to run the kernels."""
