"""A random campaign against the whole library. Run it with ``python -m stress``."""
