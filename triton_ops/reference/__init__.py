"""PyTorch references for the shared device code in `kernels`."""
