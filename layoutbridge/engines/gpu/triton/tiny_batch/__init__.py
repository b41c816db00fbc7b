"""Large batches of matrices that fit in registers."""
