"""Symmetric and Hermitian results, as one triangle and its mirror image."""
