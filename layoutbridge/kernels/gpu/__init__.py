"""Triton kernels. Each module gives a kernel, and the call of it that a plan step stands for."""
