"""Every pair of frameworks × layout × dtype does what the tables in docs/exchange.md say."""

from functools import cache
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.places import Foreign, Place, each, fetch

TARGETS = ["numpy", "torch", "cupy", "jax", "tvm"]
ERRORS = {"device": lb.DeviceError, "dtype": lb.DTypeError, "copy": lb.CopyRequiredError}
EVERYWHERE = ["torch", "jax", "tvm", "dlpack", "capsule"]
SOURCES = [Place(name) for name in [*EVERYWHERE, "numpy", "pyarrow", "strict"]]
SOURCES += [Place(name, "cuda") for name in [*EVERYWHERE, "cupy", "interface"]]

# Shape, strides and offset, in elements.
LAYOUTS = {
    "compact": ((3, 4), (4, 1), 0),
    "transposed": ((3, 4), (1, 3), 0),
    "permuted": ((2, 3, 4), (4, 8, 1), 0),
    "padded": ((3, 4), (6, 1), 0),
    "stepped": ((3, 4), (8, 2), 0),
    "broadcast": ((3, 4), (0, 1), 0),
    "reversed": ((3, 4), (4, -1), 3),
    "offset": ((3, 4), (4, 1), 1),
    "one row": ((1, 4), (-7, 1), 0),
    "0-d": ((), (), 0),
    "empty": ((0, 4), (4, 1), 0),
}


@cache
def table(title):
    """``{row: {target: cell}}`` of the documented table whose first heading is ``title``."""
    page = (Path(__file__).parents[2] / "docs" / "exchange.md").read_text()
    lines = page[page.index(f"| {title} | numpy") :].partition("\n\n")[0].splitlines()
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {
        name: dict(zip(head[1:], cells, strict=True))
        for names, *cells in rows
        for name in names.split(", ")
    }


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


class Interface:
    """A producer with nothing but ``__cuda_array_interface__``."""

    def __init__(self, inner):
        self.inner = inner

    @property
    def __cuda_array_interface__(self):
        return self.inner.__cuda_array_interface__


def make(place, layout, name):
    """A maker of the tensor, its values and its address; ``None`` if the source has no such."""
    (shape, strides, offset), dtype = LAYOUTS[layout], numpy_type(name)
    size, framework = dtype.itemsize, place.framework
    # Random bytes make NaNs and signed zeros too, so values are compared as bytes.
    data = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, 24 * size, "u1")
    byte_strides = tuple(stride * size for stride in strides)
    values = np.ndarray(shape, dtype, data, offset * size, byte_strides)
    block = torch.tensor(data, device=place.device)
    address = block.data_ptr() + offset * size
    raw = lb.from_pointer(address, shape, name, strides, block.device, block)
    forwards, standard = min(strides, default=0) >= 0, dtype.isbuiltin == 1
    if framework == "dlpack":
        x = Foreign(raw)
    elif framework == "capsule":
        return raw.__dlpack__, values, address
    elif framework == "tvm":
        import tvm_ffi

        x = tvm_ffi.from_dlpack(raw)
    elif framework == "torch":
        if not forwards or not hasattr(torch, name):
            return None
        x = block.view(getattr(torch, name)).as_strided(shape, strides, offset)
    elif framework == "jax":
        import jax

        if layout not in ("compact", "transposed", "permuted", "0-d", "empty"):
            return None
        x = jax.dlpack.from_dlpack(raw)
    elif place.is_gpu:
        import cupy

        if framework == "interface" and not standard:
            return None
        x = cupy.ndarray(shape, dtype, cupy.from_dlpack(block).data + offset * size, byte_strides)
        x = x if framework == "cupy" else Interface(x)
    else:
        x = np.ndarray(shape, dtype, block.numpy(), offset * size, byte_strides)
        if framework == "strict":
            import array_api_strict

            if not standard or name == "float16":
                return None
            x = array_api_strict.asarray(x)
        elif framework == "pyarrow":
            import pyarrow

            if not (forwards and standard and dtype.kind in "uif"):
                return None
            x = pyarrow.Tensor.from_numpy(x)
    return lambda: x, values, address


def read(x, to):
    """The type's name, the address and the bytes of a result, as its framework gives them."""
    if to == "tvm":
        # TVM cannot name complex types, nor read strided tensors.
        name, address = lb.inspect(x).dtype, x.data_ptr()
        x = fetch(lb.from_pointer(address, x.shape, name, x.strides, x.device, x))
    elif to == "torch":
        name, address = str(x.dtype).removeprefix("torch."), x.data_ptr()
        x = fetch(x.view(torch.uint8) if x.itemsize == 1 else x)
    elif to == "cupy":
        name, address = x.dtype.name, x.data.ptr
        x = fetch(x if x.itemsize == 16 else x.view(f"u{x.itemsize}"))
    else:
        name, address = x.dtype.name, x.ctypes.data if to == "numpy" else x.unsafe_buffer_pointer()
    return name, address, np.asarray(x).tobytes()


def documented(place, to, layout, name):
    cells = [table("Source")["on a GPU" if place.is_gpu else "on the host"][to]]
    cells.append(table("Type")[name][to])
    # One complex128 is the 16 bytes that JAX needs on a GPU.
    aligned = (layout, name, to, place.device) == ("offset", "complex128", "jax", "cuda")
    if place.framework != to and not aligned:
        cells.append(table("Layout")[layout][to])
    return next((cell for cell in cells if cell != "shares"), "shares")


def check_cell(place, to, layout, name, source, values, address):
    verdict = documented(place, to, layout, name)
    if verdict == "shares":
        x = source()
        strides = lb.inspect(x).strides
        result = lb.convert(x, to, allow_writable=True)
        for extent, ours, theirs in zip(
            values.shape, lb.inspect(result).strides, strides, strict=True
        ):
            assert ours == theirs or extent == 1 or not values.size
    else:
        with pytest.raises(ERRORS[verdict]):
            lb.convert(source(), to, allow_writable=True)
        # On a GPU each width of element costs a compilation.
        if verdict != "copy" or (place.is_gpu and name not in ("float32", "float8_e5m2")):
            return
        result = lb.convert(source(), to, copy=None)
    result_name, result_address, content = read(result, to)
    assert lb.inspect(result).framework == to
    assert (tuple(result.shape), result_name, content) == (values.shape, name, values.tobytes())
    assert not values.size or (result_address == address) == (verdict == "shares")


def test_the_tables_list_every_case():
    assert list(table("Layout")) == list(LAYOUTS)
    assert set(table("Type")) == set(lb.core.dtypes._KNOWN)


@each(SOURCES)
@pytest.mark.parametrize("to", TARGETS)
def test_every_cell(place, to):
    if to == "cupy" and not place.is_gpu:
        pytest.importorskip("cupy")
    failures, count = [], 0
    for layout, name in product(LAYOUTS, table("Type")):
        if (case := make(place, layout, name)) is not None:
            count += 1
            try:
                check_cell(place, to, layout, name, *case)
            except (Exception, pytest.fail.Exception) as error:
                failures.append(f"{layout} {name}: {error!r:.200}")
    assert count > 50
    assert not failures, f"{len(failures)} cells differ:\n" + "\n".join(failures[:20])


@each([Place("numpy"), Place("jax"), Place("jax", "cuda"), Place("dlpack", "cuda")])
def test_the_read_only_row(place):
    for to in TARGETS:
        if to != ("numpy" if place.is_gpu else "cupy"):
            check_read_only(place, to)


def check_read_only(place, to):
    source, values, address = make(place, "compact", "float32")
    x = source()
    if place.framework == "numpy":
        x.flags.writeable = False
    elif place.framework == "dlpack":
        x.inner.readonly = True
    if table("Source")["read-only"][to] == "shares":
        result = lb.convert(x, to)
        assert lb.inspect(result).readonly
        assert read(result, to)[1] == address
    else:
        with pytest.raises(lb.CopyRequiredError, match=r"copy=None.*allow_writable=True"):
            lb.convert(x, to)
        _, copy_address, content = read(lb.convert(x, to, copy=None), to)
        assert (copy_address != address, content) == (True, values.tobytes())
