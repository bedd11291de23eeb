"""Quantizes, trains, saves and loads whole models."""
