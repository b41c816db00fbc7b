"""Modules that TVM really compiled call layoutbridge, and get what NumPy gets."""

import re
from functools import cache
from itertools import product

import numpy as np
import pytest

import layoutbridge as lb
from tests.places import TORCH_GPU, fetch
from tests.test_package import python

FLAGS = list(product([False, True], repeat=2))
each_flag_pair = pytest.mark.parametrize(("transa", "transb"), FLAGS)


@pytest.fixture
def ffi():
    import tvm_ffi

    lb.tvm.register(override=True)
    return tvm_ffi


@pytest.fixture
def tvm(ffi):
    import tvm

    return tvm


def values(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def op(x, flag):
    return x.mT if flag else x


def stored(x, flag):
    """The compact operand that gives ``x`` under ``flag``."""
    return np.ascontiguousarray(op(x, flag))


def to_tvm(x):
    return lb.convert(x, "tvm", copy=True)


@cache
def extern(name, a, b, transa, transb, dtype="float32", result="float32", device="cpu"):
    """Compile one of TVM's own ``te.extern`` wrappers, unchanged."""
    from importlib import import_module

    import tvm
    from tvm import te

    library, function = name.split(".")
    options = {"iterative": True} if function.endswith("_iterative") else {}
    wrapper = getattr(import_module(f"tvm.contrib.{library}"), function.removesuffix("_iterative"))
    x, y = te.placeholder(a, dtype, "x"), te.placeholder(b, dtype, "y")
    z = wrapper(x, y, transa, transb, dtype=result, **options)
    # No kernel is generated, so the architecture does not matter.
    target = "llvm" if device == "cpu" else {"kind": "cuda", "arch": "sm_80"}
    return tvm.compile(te.create_prim_func([x, y, z]), tvm.target.Target(target, host="llvm"))


def run_extern(name, a, b, transa, transb, result="float32"):
    shape = np.matmul(a, b, dtype=result).shape
    x, y, out = stored(a, transa), stored(b, transb), to_tvm(np.full(shape, 99, result))
    module = extern(name, x.shape, y.shape, transa, transb, a.dtype.name, result)
    module(to_tvm(x), to_tvm(y), out)
    return lb.convert(out, "numpy")


@each_flag_pair
@pytest.mark.parametrize("library", ["cblas", "mkl", "dnnl", "cublas"])
def test_extern_matmul(tvm, library, transa, transb):
    a, b = values(2, 3), values(3, 5)
    np.testing.assert_array_equal(run_extern(f"{library}.matmul", a, b, transa, transb), a @ b)


@each_flag_pair
@pytest.mark.parametrize(
    ("name", "a_batch", "b_batch"),
    [
        ("cblas.batch_matmul", 4, 4),
        ("cblas.batch_matmul_iterative", 1, 4),
        ("mkl.batch_matmul", 1, 4),
        ("mkl.batch_matmul_iterative", 4, 4),
        ("cublas.batch_matmul", 4, 1),
    ],
)
def test_extern_batches(tvm, name, a_batch, b_batch, transa, transb):
    a, b = values(a_batch, 2, 3), values(b_batch, 3, 5)
    np.testing.assert_array_equal(run_extern(name, a, b, transa, transb), a @ b)


@pytest.mark.parametrize(("dtype", "result"), [("int8", "int32"), ("float16", "float32")])
def test_extern_results_may_be_wider(tvm, dtype, result):
    a, b = np.full((2, 9), 100, dtype), np.full((9, 3), 100, dtype)
    assert (run_extern("cublas.matmul", a, b, False, True, result) == 90_000).all()


def test_errors_keep_their_class_through_a_compiled_module(tvm):
    square = to_tvm(values(3, 3))
    with pytest.raises(lb.OverlapError, match="shares memory"):
        extern("cblas.matmul", (3, 3), (3, 3), False, False)(square, to_tvm(values(3, 3)), square)
    # TVM sizes this result's batch from the first operand alone.
    module = extern("cublas.batch_matmul", (1, 2, 3), (4, 3, 5), False, False)
    with pytest.raises(lb.ShapeError):
        module(to_tvm(values(1, 2, 3)), to_tvm(values(4, 3, 5)), to_tvm(values(1, 2, 5)))


@pytest.mark.parametrize("route", ["_read_descriptor", "_read_publicly"])
def test_borrowed_tensors_work_in_every_call(tvm, ffi, monkeypatch, route):
    from tvm import te, tirx

    from layoutbridge.exchange.tvm import private

    monkeypatch.setattr(private, "read", getattr(private, route))

    seen = []

    def callback(x, out):
        seen.append((lb.inspect(x).shape, lb.convert(x, "numpy", copy=True)))
        lb.convert(out, "torch").copy_(lb.matmul(x, x, like="torch"))

    ffi.register_global_func("tests.borrowed", callback, override=True)
    x = te.placeholder((3, 3), "float32")
    y = te.extern((3, 3), [x], lambda i, o: tirx.call_packed("tests.borrowed", *i, *o))
    a, out = values(3, 3), to_tvm(values(3, 3))
    tvm.compile(te.create_prim_func([x, y]), "llvm")(to_tvm(a), out)
    assert seen[0][0] == (3, 3)
    np.testing.assert_array_equal(seen[0][1], a)
    np.testing.assert_array_equal(out.numpy(), a @ a)


@each_flag_pair
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_flags_combine_with_strides(ffi, orders, dtype, transa, transb):
    a, b, c = values(2, 3, dtype=dtype), values(3, 5, dtype=dtype), values(2, 5, dtype=dtype)
    x, y = np.array(op(a, transa), order=orders[0]), np.array(op(b, transb), order=orders[1])
    expected = 2 * a @ b - 0.5 * c
    ffi.get_global_func("tvm.contrib.cblas.matmul")(x, y, c, transa, transb, 2.0, -0.5)
    np.testing.assert_array_equal(c, expected)


def test_a_transposed_output_is_refused_and_untouched(ffi):
    c = np.zeros((5, 2), "f4").T
    with pytest.raises(lb.TransposedOutputError):
        ffi.get_global_func("tvm.contrib.mkl.matmul")(values(2, 3), values(3, 5), c, 0, 0)
    assert not c.any()


def test_functions_without_flags(ffi):
    a, b, c = values(5, 3).T, values(5, 4), np.empty((3, 4), "f4")
    ffi.get_global_func("layoutbridge.matmul")(a, b, c)
    np.testing.assert_array_equal(c, a @ b)
    einsum = ffi.get_global_func("layoutbridge.einsum")
    einsum("ik, kj, kj -> ij", a, b, b, c)
    np.testing.assert_array_equal(c, a @ (b * b))
    with pytest.raises(lb.ShapeError):
        einsum("ij->ij", c)


def test_register_replaces_only_when_asked(ffi):
    name = "tvm.contrib.dnnl.matmul"
    assert lb.tvm.register() == []
    ffi.register_global_func(name, lambda: "theirs", override=True)
    ffi.remove_global_func("layoutbridge.matmul")
    assert lb.tvm.register() == ["layoutbridge.matmul"]
    assert ffi.get_global_func(name)() == "theirs"
    assert name in lb.tvm.register(override=True)


def relax_module(shapes, body, dtype="float32"):
    """A module of one function. An extent that is a string is dynamic."""
    from tvm import relax, tirx

    symbols = {n: tirx.Var(n, "int64") for shape in shapes for n in shape if isinstance(n, str)}
    inputs = [
        relax.Var(f"x{i}", relax.TensorType([symbols.get(n, n) for n in shape], dtype))
        for i, shape in enumerate(shapes)
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        with builder.dataflow():
            result = builder.emit_output(body(relax.op, *inputs))
        builder.emit_func_output(result)
    return builder.get()


def offloaded(tvm, module):
    """The text of the module after the pass, and a function that runs it on NumPy arrays."""
    module = lb.tvm.offload_matmul()(module)
    machine = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    return module.script(), lambda *arrays: machine["main"](*map(to_tvm, arrays)).numpy()


def test_a_relax_mlp_with_a_dynamic_batch(tvm):
    def mlp(R, x, w1, bias, w2):
        return R.linear(R.nn.relu(R.linear(x, w1, bias)), w2)

    text, run = offloaded(tvm, relax_module([("n", 7, 6), (9, 6), (9,), (4, 9)], mlp))
    assert text.count("layoutbridge.") == 2
    assert not any(name in text for name in ("R.matmul", "permute_dims", "R.add", "R.nn"))
    w1, bias, w2 = values(9, 6), values(9), values(4, 9)
    for n in (1, 5):
        x = values(n, 7, 6)
        np.testing.assert_array_equal(run(x, w1, bias, w2), np.maximum(x @ w1.T + bias, 0) @ w2.T)


def test_any_chain_of_permutations_is_folded(tvm):
    def scores(R, q, k):
        heads = R.permute_dims(R.permute_dims(k, [0, 2, 1, 3]), [0, 1, -1, -2])
        return R.matmul(R.permute_dims(q, [0, 2, 1, 3]), heads)

    text, run = offloaded(tvm, relax_module([(2, "n", 3, 4), (2, "m", 3, 4)], scores))
    assert "permute_dims" not in text
    q, k = values(2, 5, 3, 4), values(2, 6, 3, 4)
    np.testing.assert_array_equal(run(q, k), np.einsum("bnhd,bmhd->bhnm", q, k))


def test_vectors_and_a_permutation_with_another_use(tvm):
    def body(R, x, v):
        turned = tvm.relax.BlockBuilder.current().emit(R.permute_dims(x))
        return R.add(R.matmul(turned, v), R.sum(turned, axis=1))

    text, run = offloaded(tvm, relax_module([("k", 3), ("k",)], body))
    assert "R.matmul" not in text
    x, v = values(5, 3), values(5)
    np.testing.assert_array_equal(run(x, v), x.T @ v + x.sum(0))


@pytest.mark.parametrize(
    ("dtype", "result", "taken"), [("int8", "int32", True), ("float32", "int32", False)]
)
def test_the_pass_takes_only_products_that_mean_the_same(tvm, dtype, result, taken):
    module = relax_module([(2, 3), (3, 4)], lambda R, x, y: R.matmul(x, y, result), dtype)
    text, run = offloaded(tvm, module)
    assert ("layoutbridge" in text) == taken
    assert (run(np.full((2, 3), 100.5).astype(dtype), np.full((3, 4), 9, dtype)) == 2700).all()


def emit(value):
    from tvm import relax

    return relax.BlockBuilder.current().emit(value)


def shared_product(R, x, w, bias):
    product = emit(R.matmul(x, w))
    return R.multiply(R.nn.relu(R.add(product, bias)), product)


# The shapes, the function, and the operators that the pass must leave to TVM.
LAYER = [("n", 4), (4, 5), (5,)]
GRAPHS = {
    "bias first": (LAYER, lambda R, x, w, b: R.nn.gelu_tanh(R.add(b, R.matmul(x, w))), []),
    "activation alone": (LAYER, lambda R, x, w, b: R.nn.relu(R.matmul(x, w)), []),
    "exact gelu": (LAYER, lambda R, x, w, b: R.nn.gelu(R.add(R.matmul(x, w), b)), ["nn.gelu"]),
    "bias last": (LAYER, lambda R, x, w, b: R.add(R.nn.relu(R.matmul(x, w)), b), ["add"]),
    "two products": (
        LAYER,
        lambda R, x, w, b: R.add(R.matmul(x, w), R.matmul(R.abs(x), w)),
        ["abs"],
    ),
    "product used twice": (LAYER, shared_product, ["add", "nn.relu", "multiply"]),
    "bias of more axes": (
        [(3, 4), (4, 5), (2, 1, 5)],
        lambda R, x, w, b: R.add(R.matmul(x, w), b),
        ["add"],
    ),
    "einsum": (
        [("n", 4), (5, 4), (2, 5), (2, 1)],
        lambda R, x, y, z, b: R.nn.relu(
            R.add(R.einsum([x, R.permute_dims(y), z], "ij, jk, lk -> li"), b)
        ),
        [],
    ),
    "implicit output": ([(2, 3), (3, 2)], lambda R, x, y: R.einsum([x, y], "aj,jB"), []),
    "diagonal": (
        [(3, 2, 3), (4, 2)],
        lambda R, x, y: R.einsum([R.permute_dims(x, [2, 0, 1]), y], "iij,kj->ik"),
        [],
    ),
    "ellipsis": (
        [(3, 2, 4), (1, 4)],
        lambda R, x, y: R.einsum([R.permute_dims(x, [1, 0, 2]), y], "...ij,...j->...i"),
        ["permute_dims"],
    ),
    "one operand": ([(3, 4)], lambda R, x: R.einsum([x], "ij->j"), ["einsum"]),
}


@pytest.mark.parametrize(("shapes", "body", "left"), GRAPHS.values(), ids=GRAPHS)
def test_the_pass_folds_what_it_can_and_agrees_with_tvm(tvm, shapes, body, left):
    module = relax_module(shapes, body)
    text, run = offloaded(tvm, module)
    operators = set(re.findall(r"= R\.([\w.]+)\(", text)) - {"call_dps_packed"}
    assert operators == set(left)
    arrays = [values(*(3 if n == "n" else n for n in shape)) / 4 for shape in shapes]
    own = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    np.testing.assert_allclose(run(*arrays), own(*map(to_tvm, arrays)).numpy(), 1e-5, 1e-6)


def test_nothing_is_folded_out_of_its_dataflow_block(tvm):
    relax, R = tvm.relax, tvm.relax.op
    x, builder = relax.Var("x", relax.TensorType([3, 3], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            local = builder.emit(R.abs(x))
            turned, product = map(builder.emit_output, (R.permute_dims(local), R.matmul(local, x)))
        builder.emit_func_output(R.matmul(turned, R.nn.relu(product)))
    _, run = offloaded(tvm, builder.get())
    a = values(3, 3)
    np.testing.assert_array_equal(run(a), abs(a).T @ np.maximum(abs(a) @ a, 0))


@each_flag_pair
def test_unsigned_times_signed_bytes(tvm, transa, transb):
    from tvm.contrib import mkl

    a, b = (values(2, 300) + 251).astype("uint8"), (values(300, 4) - 123).astype("int8")
    x, y = stored(a, transa), stored(b, transb)
    inputs = [tvm.te.placeholder(z.shape, z.dtype.name) for z in (x, y)]
    result = mkl.matmul_u8s8s32(*inputs, transa, transb, dtype="int32")
    out = tvm.runtime.empty((2, 4), "int32")
    tvm.compile(tvm.te.create_prim_func([*inputs, result]), "llvm")(to_tvm(x), to_tvm(y), out)
    np.testing.assert_array_equal(out.numpy(), a.astype("int32") @ b)


@pytest.mark.parametrize("framework", ["numpy", "torch", "tvm"])
def test_a_conversion_that_may_copy_suits_tvms_functions(tvm, framework):
    base = lb.convert(values(8, 8), "numpy", copy=True)
    views = [base, base.T, base[:, :3], base[::2], base[:1], base[:, :1].T, base[:1, None, :]]
    for view in [*views, np.lib.stride_tricks.as_strided(base, (2, 8), (0, 4)), base[:0].T]:
        x = lb.convert(lb.convert(view, framework), "tvm", copy=None)
        assert not view.size or (x.data_ptr() == base.ctypes.data) == view.flags.c_contiguous
        np.testing.assert_array_equal(negation(view.shape)(x).numpy(), -view)
        np.testing.assert_array_equal(x.numpy(), view)


@cache
def negation(shape):
    import tvm

    module = relax_module([shape], lambda R, x: R.negative(x))
    return tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]


def race_on_tvms_stream(ffi, call):
    """``call(a, b, out)`` computes ``a.T @ b``, and must follow the work on TVM's stream."""
    import torch

    a, b, out = (TORCH_GPU.put(values(*shape)) for shape in ((3, 2), (3, 5), (2, 5)))
    tensors, side = [ffi.from_dlpack(x) for x in (a, b, out)], torch.cuda.Stream()
    a.mul_(1)
    with ffi.use_raw_stream(ffi.device("cuda", 0), side.cuda_stream):
        torch.cuda.synchronize()
        call(*tensors)
        lb.einsum("ki,kj->ij", *tensors[:2])
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(600_000_000)
            a.mul_(2)
        call(*tensors)
        result = lb.einsum("ki,kj->ij", *tensors[:2])
        # torch is on its default stream here, which the conversion must order.
        shared = lb.convert(result, "torch")
        assert not side.query()
    expected = 2 * values(3, 2).T @ values(3, 5)
    np.testing.assert_array_equal(fetch(shared), expected)
    side.synchronize()
    np.testing.assert_array_equal(fetch(out), expected)


@pytest.mark.gpu
def test_a_registered_function_runs_on_tvms_stream(ffi):
    gemm = ffi.get_global_func("tvm.contrib.cublas.matmul")
    race_on_tvms_stream(ffi, lambda *tensors: gemm(*tensors, True, False))


@pytest.mark.gpu
def test_a_compiled_module_runs_on_tvms_stream(tvm, ffi):
    race_on_tvms_stream(ffi, extern("cublas.matmul", (3, 2), (3, 5), True, False, device="cuda"))


def test_it_works_when_tvm_ffi_renames_what_is_private(ffi):
    code = """
import numpy as np, tvm_ffi, layoutbridge as lb
own = tvm_ffi.core._env_get_current_stream
del tvm_ffi.core._env_get_current_stream
tvm_ffi.get_raw_stream = lambda device: own(device.dlpack_device_type(), device.index)
tvm_ffi.core.Tensor = type("Moved", (), {"__slots__": ()})
x = tvm_ffi.from_dlpack(np.arange(4).reshape(2, 2).T * 1j)
print(np.from_dlpack(lb.matmul(x, x)).real.tolist())
from layoutbridge.exchange.tvm import private
print(private.read.__name__, private.current_stream(0))
"""
    assert python("-c", code).splitlines() == ["[[-2.0, -6.0], [-3.0, -11.0]]", "_read_publicly 0"]
