"""`python -m triton_ops`, the same as `triton-ops`."""

from .cli.main import main

main()
