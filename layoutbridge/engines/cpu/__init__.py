"""The engines for host memory."""
