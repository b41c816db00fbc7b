"""Elementwise work between any layouts, in one pass."""
