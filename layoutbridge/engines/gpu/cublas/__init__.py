"""GEMMs and copies by cuBLASLt."""
