"""The `triton-ops` command-line interface."""
