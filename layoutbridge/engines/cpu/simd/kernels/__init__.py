"""The code of the kernels, as LLVM's IR. It is imported only to build one that is not on disk."""
