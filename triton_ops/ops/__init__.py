"""The public operators, one subpackage each."""
