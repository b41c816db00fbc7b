"""What users stored with any earlier format still opens, and gives the same results."""

import pickle
import pickletools
import platform
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import layoutbridge as lb
import layoutbridge.integrations.torch
from layoutbridge.testing.products import ProductOptions
from tests.format1_cases import Layer, calls, layer_inputs, values
from tests.places import NUMPY, TORCH_GPU, fetch
from tests.test_package import python

DATA = Path(__file__).parent / "data"
CALLS = calls()
CPU_FILES = ["format1/cpu_plans", "format1/cpu_plans_protocol_2", "format2/cpu_plans"]
GPU_FILES = ["format1/gpu_plans", "format2/gpu_plans"]
TENSORS = ("out", "c", "bias", "scale_a")


def stored(name):
    return pickle.loads((DATA / f"{name}.pickle").read_bytes())


def moved(x, place):
    """A copy with the same strides."""
    if not isinstance(x, np.ndarray):
        return x
    if not x.size:
        return x if place is NUMPY else place.put(x)
    strides = tuple(stride // x.itemsize for stride in x.strides)
    flat = np.zeros(1 + np.dot(np.subtract(x.shape, 1), strides), x.dtype)
    np.lib.stride_tricks.as_strided(flat, x.shape, x.strides)[...] = x
    return place.view(flat, x.shape, strides, 0)[0]


def assert_runs(plan, name, place=NUMPY):
    """Its result is that of the call which it was made from."""
    arguments, options = CALLS[name]
    operands = [moved(x, place) for x in arguments if not isinstance(x, str | list)]
    keyed = {key: moved(options[key], place) for key in TENSORS if key in options}
    result = fetch(plan(*operands, **keyed))
    meaning = {key: x for key, x in options.items() if key in ProductOptions.__annotations__}
    if "beta" in options and "c" not in options:
        meaning["c"] = options["out"]
    lb.testing.assert_product_close(result, *arguments, **meaning)
    return result


@pytest.mark.parametrize("file", CPU_FILES)
def test_cpu_plans_run(file):
    plans = stored(file)
    assert plans.keys() == CALLS.keys()
    # Checking the largest results takes seconds, and one file is enough for that.
    for name in plans.keys() - {"halves", "short sum"} if file != CPU_FILES[0] else plans:
        assert type(plans[name]) is lb.Plan
        assert_runs(plans[name], name)


def test_an_old_plan_keeps_its_options_and_its_type():
    plans = stored("format1/cpu_plans")
    # A Python number among the operands would now make this one float64.
    assert assert_runs(plans["scalars"], "scalars").dtype == "float32"
    assert isinstance(plans["like"](*CALLS["like"][0]), torch.Tensor)
    assert plans["spread"].backend == "blas"
    assert "precision='split'" in str(plans["split"])
    assert str(pickle.loads(pickle.dumps(plans["layer"]))) == str(plans["layer"])
    with pytest.raises(lb.ShapeError):
        plans["plain"](values(3, 2).T, values(3, 4))


@pytest.mark.parametrize("file", GPU_FILES)
def test_gpu_plans_load_and_print_without_a_gpu(file):
    code = f"""
import pickle, sys
print(*pickle.load(open({str(DATA / file)!r} + ".pickle", "rb")).values())
assert not {{"cuda", "nvmath", "triton", "torch"}} & sys.modules.keys()
"""
    printed = python("-c", code)
    assert printed.count("out: ") >= len(CALLS) - 2
    assert "on cuda:0" in printed and "on cpu" not in printed
    assert "matmul on cublas" in printed and "matmul on kernel" in printed


@pytest.mark.gpu
@pytest.mark.parametrize("file", GPU_FILES)
def test_gpu_plans_run(file):
    for name, plan in stored(file).items():
        assert_runs(plan, name, TORCH_GPU)


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_is_stored_as_plain_values_and_comes_back_the_same(name):
    arguments, options = CALLS[name]
    plan = lb.plan(*arguments, **options)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert str(pickle.loads(pickle.dumps(plan, protocol))) == str(plan)
    data = pickle.dumps(plan, 3)
    classes = {x for code, x, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    assert classes <= {"layoutbridge Plan", "builtins complex"}
    assert len(data) < 2000


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (("ij->i", torch.ones(2, 3, dtype=torch.int8)), {}),
        (("ij,jk,kl", *[values(3, 3)] * 3), {"optimize": [(1, 2), (0, 1)], "order": "F"}),
        ((values(3, 3) / 2, values(3, 3)), {"dtype": "int8", "casting": "unsafe"}),
        ((values(2, 3), values(2, 4)), {"axes": [(1, 0), (0, 1), (1, 0)], "alpha": 1e-40}),
        (([[1, 2]], [[3], [4]]), {}),
        ((",i", 2.5, values(3, dtype="int8")), {}),
    ],
)
def test_each_option_survives(arguments, options):
    plan = lb.plan(*arguments, **options)
    loaded, operands = pickle.loads(pickle.dumps(plan)), arguments[isinstance(arguments[0], str) :]
    assert str(loaded) == str(plan)
    np.testing.assert_array_equal(fetch(loaded(*operands)), fetch(plan(*operands)), strict=True)


def test_a_tuned_plan_keeps_a_route_that_the_costs_would_not_choose(monkeypatch):
    from layoutbridge.calls import tuning

    monkeypatch.setattr(tuning, "measure", lambda _, __, plans: range(len(plans), 0, -1))
    arguments, options = CALLS["tuned"]
    plan = lb.plan(*arguments, **options)
    assert plan._rank > 0
    assert str(pickle.loads(pickle.dumps(plan))) == str(plan)


def test_no_stand_in_hides_a_module_of_today():
    from layoutbridge.calls.plan import _MODULES

    paths = [Path(lb.__file__).parent.joinpath(*name.split(".")) for name in _MODULES]
    assert not [x for x in paths if x.exists() or x.with_suffix(".py").exists()]


def test_a_later_format_is_refused():
    record = lb.plan(np.eye(2), np.eye(2)).__getstate__() | {"format": 99}
    with pytest.raises(lb.OptionError, match="format 99"):
        lb.Plan.__new__(lb.Plan).__setstate__(record)


def test_an_exported_torch_program_runs():
    expected = Layer()(*layer_inputs())
    program = torch.export.load(DATA / "format1" / "layer.pt2")
    torch.testing.assert_close(program.module()(*layer_inputs()), expected)


def test_the_documented_import_lets_a_new_process_load_every_operator(tmp_path):
    class Experts(torch.nn.Module):
        def forward(self, a, b, sizes):
            return lb.ragged_matmul(a, b, sizes)

    inputs = torch.ones(4, 3), torch.ones(2, 3, 5), torch.tensor([1, 3])
    torch.export.save(torch.export.export(Experts(), inputs), path := tmp_path / "experts.pt2")
    code = (
        "import sys, torch, layoutbridge.integrations.torch\n"
        "programs = [torch.export.load(path) for path in sys.argv[1:]]\n"
        "print(programs[0].module()(*programs[0].example_inputs[0]).sum().item())"
    )
    assert python("-c", code, str(path), str(DATA / "format1" / "layer.pt2")) == "60.0\n"


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="compiled for x86-64 Linux"
)
def test_compiled_tvm_modules_run():
    import tvm
    from tvm import relax

    lb.tvm.register()
    x, w = values(2, 3), values(4, 3)
    a, b, out = map(tvm.runtime.tensor, (x, w, values(2, 4)))
    tvm.runtime.load_module(str(DATA / "format1" / "extern.so"))(a, b, out)
    np.testing.assert_array_equal(out.numpy(), x @ w.T)
    module = tvm.runtime.load_module(str(DATA / "format1" / "relax.so"))
    result = relax.VirtualMachine(module, tvm.cpu())["main"](a, b)
    np.testing.assert_array_equal(result.numpy(), np.maximum(x @ w.T, 0))
