"""The CUDA driver: contexts, stream ordering and memory. Imported only for CUDA tensors."""

from importlib.util import find_spec

from layoutbridge.errors import BackendError

if find_spec("nvmath") is None:
    raise BackendError(
        "CUDA tensors need nvmath-python and cuBLAS. Install layoutbridge with the extra for "
        "your CUDA version: pip install '.[cu13]' or '.[cu12]'."
    )
