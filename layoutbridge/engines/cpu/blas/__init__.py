"""Products and passes by NumPy's BLAS and ufuncs, or by torch's BLAS."""
