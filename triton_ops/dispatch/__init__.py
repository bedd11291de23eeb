"""Connects an `Operator` to the backends, autograd, the PyTorch dispatcher and DTensor."""
