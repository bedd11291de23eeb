"""Multiplication or division by a scalar, for every dtype."""
