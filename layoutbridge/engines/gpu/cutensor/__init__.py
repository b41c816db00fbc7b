"""Contractions, sums and elementwise operations by cuTENSOR."""
