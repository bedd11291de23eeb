"""Executes the PTX that Triton compiles, on CPU tensors, through the compile-only driver.

It covers what the interpreter cannot: the compiler's layouts and summation order, specialized
arguments, fused multiply-adds, hardware casts and flushed subnormals. Approximate instructions are
deliberately rounded away from the nearest value, within a GPU's error bounds. It does not model
ptxas, data races between threads, or AMD GPUs.
"""
