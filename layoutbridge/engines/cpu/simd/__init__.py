"""Our own vector kernels."""
