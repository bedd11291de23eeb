"""Bias, activation and quantization, fused into one kernel."""
