"""Conversion of floating-point values to 8-bit quantized values."""
