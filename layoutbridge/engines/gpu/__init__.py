"""The engines for CUDA memory."""
