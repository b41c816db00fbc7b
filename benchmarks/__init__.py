"""Race layoutbridge against its peers: ``python -m benchmarks --help``."""
