"""Conversion of quantized values to floating point."""
