"""What a program can observe stays as it is without us."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from numpy import einsum as imported_before
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.integrations.accelerate.comparing import accelerated, integers, same, tensor

A, B, SQUARE = integers(5, 7), integers(7, 3, seed=1), integers(6, 6)
X, Y = tensor(2, 5, 7), tensor(2, 7, 3, seed=1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: A @ B,
        lambda: np.matmul(A, B, out=None),
        lambda: np.matmul(A, B, np.empty((5, 3))),
        lambda: np.dot(A, B, out=np.empty((5, 3))),
        lambda: np.dot(A[0], A[1]),
        lambda: np.tensordot(A, A + 1),
        lambda: np.tensordot(A, B, axes=(1, 0)),
        lambda: imported_before("ij,jk", A, B),
        lambda: np.einsum(A, [0, 1], B, [1, 2], [2, 0], out=np.empty((3, 5))),
        lambda: np.einsum("ij,jk,kl", A, B, B.T, optimize=["einsum_path", (1, 2), (0, 1)]),
        lambda: np.einsum("ii", SQUARE),
        lambda: A.astype("float16") @ B.astype("float16"),
        lambda: X @ Y,
        lambda: X.matmul(Y),
        lambda: X.bmm(Y),
        lambda: torch.mm(X[0], Y[0]),
        lambda: torch.addmm(Y[0, 0], X[0], Y[0]),
        lambda: torch.linalg.matmul(X, Y),
        lambda: X.bfloat16() @ Y.bfloat16(),
        lambda: torch.einsum("bij,bjk->kib", [X, Y]),
        lambda: torch.tensordot(X, Y, dims=([0, 2], [0, 1])),
        lambda: functional.linear(X, Y[0].T, bias=Y[0, 0]),
    ],
)
def test_every_spelling_is_taken(call):
    assert same(call) == 1


class Subclass(np.ndarray):
    pass


class Marked(torch.Tensor):
    pass


def written_over():
    x = SQUARE.copy()
    return np.matmul(x, x, out=x)


def in_place():
    x = SQUARE.copy()
    x @= SQUARE
    return x


@pytest.mark.parametrize(
    "call",
    [
        written_over,
        in_place,
        lambda: np.matmul(A, B, out=np.empty((3, 5)).T),
        lambda: np.dot(A, B, np.empty((3, 5)).T),
        lambda: np.matmul(A, B, out=np.empty((5, 3), "float32")),
        lambda: np.matmul(A, B, out=np.empty((2, 5, 3))),
        lambda: np.matmul(A, B, dtype="float32"),
        lambda: A.view(Subclass) @ B,
        lambda: np.einsum("ij,jk", A.tolist(), B),
        lambda: np.dot(A, np.array(2.0)),
        lambda: A.astype(object) @ B,
        lambda: A.astype(">f8") @ B,
        lambda: A.astype("longdouble") @ B,
        lambda: A.astype("longlong") @ B.astype("longlong"),
        lambda: A[:0] @ B,
        lambda: np.dot(A, A.T, np.empty((5, 5))),
        lambda: A @ A,
        lambda: np.matmul(A),
        lambda: np.dot(a=A, b=B),
        lambda: np.einsum(),
        lambda: np.einsum("ij,jk->iz", A, B),
        lambda: np.einsum("...j,jk->k", A, B),
        lambda: np.einsum("ij,jk,kl", A, B, B.T, optimize="unheard of"),
        lambda: np.einsum("ij,jk", A.astype("float32"), B, casting="no"),
        lambda: np.tensordot(A, B, ([1, 1], [0, 0])),
        lambda: np.tensordot(A, B, axis=1),
        lambda: X @ X,
        lambda: X @ Y.float(),
        lambda: X @ 2,
        lambda: torch.mm(X, Y),
        lambda: torch.addmm(Y[0, 0], X, Y),
        lambda: torch.addmm(Y[0, 0], X[0], Y[0], beta=2),
        lambda: torch.bmm(X, Y[:1]),
        lambda: torch.matmul(X, Y, out=torch.empty(0, dtype=X.dtype)),
        lambda: X.as_subclass(Marked) @ Y,
        lambda: X[0].to_sparse() @ Y[0],
        lambda: (X.to("meta") @ Y.to("meta")).shape,
        lambda: torch.einsum("bij->b", X.int()),
        lambda: X.bool() @ Y.bool(),
        lambda: functional.linear(X, Y[0].T[:, :1]),
    ],
)
def test_the_rest_is_the_frameworks_with_its_errors(call):
    assert same(call) == 0


@pytest.mark.parametrize("subscripts", ["ii->i", "ij->ji", "ij"])
def test_a_view_stays_a_view(subscripts):
    with accelerated():
        assert np.shares_memory(np.einsum(subscripts, SQUARE), SQUARE)
        x = torch.from_numpy(SQUARE)
        assert torch.einsum(subscripts, x).data_ptr() == x.data_ptr()


@pytest.mark.parametrize("how", ["warn", "raise"])
@pytest.mark.parametrize("function", [np.matmul, np.dot])
@pytest.mark.parametrize(("dtype", "size"), [("f8", 1e200), ("f8", 1e-200), ("f2", 300)])
def test_numpy_reports_floating_point_errors_from_the_programs_line(function, how, dtype, size):
    with np.errstate(over=how, under=how if size < 1 else "ignore"):
        assert not same(
            lambda: function(np.full((4, 5), size, dtype), np.full((5, 3), size, dtype))
        )


def test_a_sum_is_not_factored_round_an_infinity():
    same(lambda: np.einsum("i,j->", np.array([2.0, -1.0]), np.array([np.inf, 1.0])))
    a, b = np.array([[2.0, -1.0]] * 2), np.array([[np.inf, 1.0], [1.0, 1.0]])
    same(lambda: np.einsum("ij,jk,kl->il", a, np.ones((2, 2)), b))


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(900, 3, 3), (37, 501), (300, 200), (2, 260, 130)])
def test_a_gram_matrix_is_exactly_symmetric(shape, dtype, wrap):
    values = np.random.default_rng(0).normal(size=(2, *shape))
    x = wrap((values[0] + 1j * values[1] if dtype == "complex128" else values[0]).astype(dtype))
    other = x + 1
    with accelerated() as report:
        # The same layouts, first in one array and then in two.
        gram, product = x @ x.mT, x @ other.mT
    assert report.taken == 2
    assert (gram == gram.mT).all()
    np.testing.assert_allclose(gram, x @ x.mT, atol=1e-3)
    np.testing.assert_allclose(product, x @ other.mT, atol=1e-3)


def test_a_result_can_be_resized():
    with accelerated() as report:
        product = integers(40, 50) @ integers(50, 60)
    product.resize((3, 2), refcheck=False)
    assert report.taken == 1


def test_the_functions_are_the_same_objects():
    def functions():
        return np.matmul, np.dot, np.einsum, torch.matmul, torch.Tensor.bmm, functional.linear

    class Duck:
        def __array_ufunc__(self, ufunc, *arguments):
            return ufunc is np.matmul

    before, signature = dict.fromkeys(functions(), 1), inspect.signature(np.einsum)
    with accelerated():
        assert all(function in before for function in functions())
        assert inspect.signature(np.einsum) == signature
        assert pickle.loads(pickle.dumps(np.dot)) is np.dot
        assert (A @ Duck()) is True


def test_a_function_mode_sees_the_same_calls():
    class Log(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    seen = []
    with accelerated() as report, Log():
        torch.matmul(X, Y)
    assert (seen, report.taken) == ([torch.matmul], 1)


def test_torchs_settings_rule():
    x, y = X.float(), Y.float()
    with torch.autocast("cpu", torch.bfloat16):
        assert not same(lambda: x @ y)
    torch.set_float32_matmul_precision("medium")
    try:
        assert not same(lambda: x @ y)
    finally:
        torch.set_float32_matmul_precision("highest")
    with torch.inference_mode():
        assert same(lambda: x @ y)
    with torch.no_grad():
        assert same(lambda: tensor(2, 5, 7, grad=True) @ Y)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("during", ["forward", "backward"])
def test_checkpointing_survives_a_change_of_route(reentrant, during):
    def gradient(accelerates):
        x, w = tensor(4, 3, 1, 6, grad=True), tensor(3, 6, 5, grad=True)
        forward = lambda: checkpoint(lambda x: (x @ w).square(), x, use_reentrant=reentrant)  # noqa: E731
        with accelerated(everything="forward" in accelerates):
            y = forward()
        with accelerated(everything="backward" in accelerates):
            y.sum().backward()
        return x.grad, w.grad

    torch.testing.assert_close(gradient([during]), gradient([]))


@pytest.mark.parametrize("permuted", [False, True])
def test_autograd_minds_a_changed_operand_exactly_when_torch_would(permuted):
    def gradient():
        x, w = tensor(4, 3, 5, 6), tensor(4, 3, 6, 2, grad=True)
        x = x.transpose(0, 1).contiguous().transpose(0, 1) if permuted else x
        y = x @ w
        x += 1
        try:
            return torch.autograd.grad(y.sum(), w)[0]
        except RuntimeError:
            return "refused"

    assert (not permuted) == isinstance(gradient(), str)
    assert same(gradient)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: functional.linear(x, w, w[0]),
        lambda x, w: torch.einsum("bij,jk,kl->lb", x, w, w),
        lambda x, w: x @ w.detach(),
    ],
)
def test_gradients_can_be_batched(call):
    pair = tensor(2, 1, 3, grad=True), tensor(3, 3, grad=True)
    function = lambda x: call(x, pair[1] * x.sum()).sin()  # noqa: E731
    with accelerated() as report:
        ours = torch.autograd.functional.hessian(
            lambda x: function(x).sum(), pair[0], vectorize=True
        )
        assert torch.autograd.gradcheck(call, (pair[0], pair[1].detach()), check_batched_grad=True)
    theirs = torch.autograd.functional.hessian(lambda x: function(x).sum(), pair[0])
    torch.testing.assert_close(ours, theirs)
    assert report.taken


@pytest.mark.parametrize(
    "shapes", [((5, 7), (7, 3)), ((2, 5, 7), (7, 3)), ((4, 2, 5, 7), (2, 7, 3))]
)
@pytest.mark.parametrize("turned", [False, True])
def test_a_gradient_of_matmul_lies_as_torchs_does(shapes, turned):
    def gradients():
        pair = [tensor(*shape, grad=True) for shape in shapes]
        pair = [x.transpose(0, -1).contiguous().transpose(0, -1) if turned else x for x in pair]
        y = torch.matmul(*pair)
        return torch.autograd.grad(y, pair, y.detach())

    assert same(gradients)


def layer(x, y):
    return torch.einsum("bij,bjk->bik", x, y) + x @ y


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        lambda: torch.jit.script(layer),
        lambda: torch.jit.trace(layer, (X + 1, Y)),
        lambda: torch.fx.symbolic_trace(layer),
        lambda: torch.fx.experimental.proxy_tensor.make_fx(layer)(X + 1, Y),
        lambda: torch.compile(layer, backend="aot_eager", fullgraph=True),
        lambda: lambda x, y: torch.vmap(layer, (0, None))(x[None], y)[0],
        lambda: lambda x, y: torch.func.jvp(layer, (x, y), (x, y))[1] / 2,
    ],
)
def test_compilers_and_transforms_see_torchs_own_operators(transform):
    with accelerated():
        result = transform()(X, Y)
    assert torch.equal(result, layer(X, Y))


def test_dynamo_never_compiles_a_hook():
    names = []

    def backend(graph, inputs):
        names.append([node.name for node in graph.graph.nodes])
        return graph

    @torch.compiler.disable(recursive=False)
    def skipped(x, y):
        return x @ y, A @ B

    with accelerated() as report:
        torch.compile(lambda x, y: skipped(x + 1, y), backend=backend)(X, Y)
    assert (len(names), report.taken) == (1, 2)


def test_numba_still_knows_numpys_functions():
    import numba

    with accelerated():
        assert np.array_equal(numba.njit(lambda a, b: np.dot(a, b))(A, B), A @ B)
