"""A GEMM on any strides."""
