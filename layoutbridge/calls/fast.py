"""Hand-inlined forms of the commonest small calls, where one more Python frame would show.

Each does exactly what the general path does, and ``test_fast.py`` compares them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from layoutbridge.calls.by_rule.prepare import by_rule
from layoutbridge.calls.cache import PREPARED, remember
from layoutbridge.calls.integration import INTEGRATIONS
from layoutbridge.calls.options import BIASED, DEFAULTS, Request
from layoutbridge.calls.running import Runner, quiet, reraise
from layoutbridge.calls.scalar_operands import SCALAR_TYPES
from layoutbridge.calls.spellings import tensordot_form
from layoutbridge.core.imports import load
from layoutbridge.core.layout import PLAN_ALIGNMENT, cuda_index
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.registry import BY_TYPE, READERS, REGISTERED
from layoutbridge.problem.problem import Form
from layoutbridge.problem.subscripts import Subscripts

if TYPE_CHECKING:
    from layoutbridge.calls.reading import Reading
    from layoutbridge.engines.registry import Launch
    from layoutbridge.planning.schedule import Schedule

MISALIGNMENT = PLAN_ALIGNMENT - 1
_MOST_FORMS, _MOST_TYPES = 1 << 14, 1024
_forms: dict[Any, Subscripts] = {}
_SCALARS = DEFAULTS.scalars
# The exact classes that have a module in ``shortcuts``.
_PLAIN = {
    ("numpy", "ndarray"): "numpy",
    ("torch", "Tensor"): "torch",
    ("torch.nn.parameter", "Parameter"): "torch",
    ("jaxlib._jax", "ArrayImpl"): "jax",
}


class _Shortcuts(dict[type, Any]):
    """For the class of ``a``: a function of the form, ``a``, ``b`` and a bias, or ``None``.

    That gives the result, or else ``None``.
    """

    def __missing__(self, cls: type) -> Any:
        if len(self) >= _MOST_TYPES:
            self.clear()
        name = _PLAIN.get((cls.__module__, cls.__name__))
        # What a user registers for a class comes first.
        if name and not any(base in REGISTERED for base in cls.__mro__):
            self[cls] = load(f"layoutbridge.calls.shortcuts.{name}").product
        return self.setdefault(cls, None)


SHORTCUTS = _Shortcuts()
BY_TYPE.append(SHORTCUTS)


def pair(form: Form, a: Any, b: Any) -> Any:
    """A call on two operands with no ``out`` and no option, or ``None`` if it is not prepared."""
    shortcut = SHORTCUTS[cls := type(a)]
    if shortcut is not None and (result := shortcut(form, a, b, None)) is not None:
        return result
    tensors = a, b
    integration = INTEGRATIONS[cls]
    if integration is not None and integration.intercepts(tensors):
        return integration.call(form, tensors, None, {})
    a_adapter, a_probe = b_adapter, b_probe = READERS[cls]
    if type(b) is not cls:
        integration = INTEGRATIONS[type(b)]
        if integration is not None and integration.intercepts(tensors):
            return integration.call(form, tensors, None, {})
        if isinstance(a, SCALAR_TYPES) or isinstance(b, SCALAR_TYPES):
            return None
        b_adapter, b_probe = READERS[type(b)]
    try:
        a_layout, a_address, a_held = a_probe(a)
        b_layout, b_address, b_held = b_probe(b)
    except ExchangeError:
        return None
    key = (
        form, None, 2, a_adapter, a_layout, a_address & MISALIGNMENT,
        b_adapter, b_layout, b_address & MISALIGNMENT, a_address == b_address,
    )  # fmt: skip
    if (prepared := PREPARED.get(key)) is None:
        if (prepared := by_rule(key)) is None:
            return None
        remember(key, prepared, prepared.nbytes)
    return prepared.run(tensors, [a_address, b_address], (a_held, b_held), _SCALARS, None)


def layer(a: Any, b: Any, bias: Any) -> Any:
    """``matmul`` with no option but a bias, if that is prepared and all three are of one type."""
    shortcut = SHORTCUTS[cls := type(a)]
    if shortcut is not None and (result := shortcut(None, a, b, bias)) is not None:
        return result
    tensors = a, b, bias
    if type(b) is not cls or type(bias) is not cls:
        return None
    integration = INTEGRATIONS[cls]
    if integration is not None and integration.intercepts(tensors):
        return integration.call(None, (a, b), None, {"bias": bias})
    adapter, probe = READERS[cls]
    try:
        (x, p, x_held), (y, q, y_held), (z, r, z_held) = probe(a), probe(b), probe(bias)
    except ExchangeError:
        return None
    prepared = PREPARED.get((
        None, BIASED, 2, adapter, x, p & MISALIGNMENT, adapter, y, q & MISALIGNMENT,
        adapter, z, r & MISALIGNMENT, p == q,
    ))  # fmt: skip
    return prepared and prepared.run(tensors, [p, q, r], (x_held, y_held, z_held), _SCALARS, None)


def remembered_tensordot_form(a: Any, b: Any, axes: Any, dims: Any) -> Subscripts:
    """``tensordot_form``, looked up where the axes are a count or two lists of integers."""
    try:
        given = axes if dims is None else dims
        if type(given) is int:
            listed: Any = (given,)
        else:
            of_a, of_b = given
            listed = (len(of_a), *of_a, *of_b)
        key = type(a), type(b), a.ndim, b.ndim, dims is None or (axes,), listed
        if (form := _forms.get(key)) is not None:
            return form
    except Exception:
        return tensordot_form(a, b, axes, dims)
    form = tensordot_form(a, b, axes, dims)
    if len(_forms) < _MOST_FORMS and all(type(axis) is int for axis in listed):
        _forms[key] = form
    return form


def shortened(
    run: Runner, reading: Reading, schedule: Schedule, launches: Sequence[Launch]
) -> Runner:
    """A runner that skips the general one's loops, if the work is one launch into a new result."""
    if not schedule.problem.out_is_new or len(launches) != 1 or schedule.scratch_bytes:
        return run
    index = cuda_index(schedule.problem.out.device)
    return run if index is None else _one_launch(run, reading, launches[0], index)


def _lone_product(schedule: Schedule) -> Any:
    """The one NumPy call that does all of a schedule's work, if there is one."""
    if [step.engine.name for step in schedule.launched] != ["numpy"]:
        return None
    plain_product = load("layoutbridge.engines.cpu.blas.gemm").plain_product
    return plain_product(schedule.launched[0], schedule.problem.out.shape)


def _one_launch(run: Runner, reading: Reading, launch: Launch, index: int) -> Runner:
    driver, result = load("layoutbridge.cuda.driver"), reading.result
    if launch.workspace or not load("layoutbridge.calls.cuda_runner").has_one_stream(
        reading.adapters, result, index
    ):
        return run
    context, current_context = driver.context(index), driver.cu.cuCtxGetCurrent
    allocate, publish = result.allocator(reading.problem.out), result.publish
    alone, current_stream = launch.run, result.current_stream
    is_captured = load("layoutbridge.exchange.ordering").capture_finder(result, (), index)

    def run_alone(
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        asked: int | None,
    ) -> Any:
        if asked is not None or current_context()[1] != context or (is_captured and is_captured()):
            return run(tensors, addresses, held, scalars, asked)
        try:
            stream = current_stream(index) or 0
            out, address = allocate(stream)
            addresses.append(address)
            alone(addresses, scalars, stream)
            return publish(out, stream)
        except Exception as error:
            reraise(error)

    return run_alone


def fixed(
    reading: Reading, schedule: Schedule, request: Request, otherwise: Callable[[], Any]
) -> Callable[[], Any] | None:
    """Run a lone step on tensors that never move, with its arguments made once."""
    if request.stream is not None or schedule.problem.out_is_new or schedule.scratch_bytes:
        return None
    index = cuda_index(schedule.problem.out.device)
    if index is None:
        return _fixed_product(reading, schedule)
    return _fixed_kernel(reading, schedule, request.scalars, index, otherwise)


def _fixed_product(reading: Reading, schedule: Schedule) -> Callable[[], Any] | None:
    if (lone := _lone_product(schedule)) is None:
        return None
    addresses = reading.addresses
    x, y, z = (view(addresses[slot]) for view, slot in zip(lone.views, lone.slots, strict=True))
    if np.may_share_memory(z, x) or np.may_share_memory(z, y):
        return None
    multiply, mark_written, out = lone.multiply, reading.result.mark_written, reading.tensors[-1]

    marks = type(out) is not np.ndarray

    def run() -> Any:
        quiet().run(multiply, x, y, z)
        if marks:
            mark_written(out, None)
        return out

    return run


def _fixed_kernel(
    reading: Reading,
    schedule: Schedule,
    scalars: tuple[complex, ...],
    index: int,
    otherwise: Callable[[], Any],
) -> Callable[[], Any] | None:
    result, out = reading.result, reading.tensors[-1]
    if [step.engine.name for step in schedule.launched] != ["triton"] or not load(
        "layoutbridge.calls.cuda_runner"
    ).has_one_stream(reading.adapters, result, index):
        return None
    driver, streams = load("layoutbridge.cuda.driver"), load("layoutbridge.cuda.streams")
    context, cu = driver.context(index), driver.cu
    with driver.entered(index), driver.outside_capture():
        if cu.cuCtxGetCurrent()[1] != context:
            return None
        as_graph = load("layoutbridge.engines.gpu.triton.launch").as_graph
        graph = as_graph(schedule.launched[0], index, reading.addresses, scalars)
    current_stream, mark_written = result.current_stream, result.mark_written
    is_captured = load("layoutbridge.exchange.ordering").capture_finder(result, (), index)

    def run() -> Any:
        stream = current_stream(index)
        # One graph cannot be launched into the capture of another.
        if (
            cu.cuCtxGetCurrent()[1] != context
            or (stream and streams.is_capturing(stream))
            or (is_captured and is_captured())
        ):
            return otherwise()
        with graph.lock:
            status = cu.cuGraphLaunch(graph.handle, stream)
        if status[0]:
            driver.check(status)
        mark_written(out, stream)
        return out

    return run
