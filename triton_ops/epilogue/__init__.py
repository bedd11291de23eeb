"""The quantization epilogue, which converts a kernel's float result to a `Quantized`."""
