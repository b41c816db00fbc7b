"""Vectors times matrices along two batch axes."""
