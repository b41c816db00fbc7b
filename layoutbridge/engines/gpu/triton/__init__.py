"""Our own GPU kernels, one to a folder."""
