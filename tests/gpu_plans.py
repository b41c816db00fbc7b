"""Plan for a described GPU from layouts alone."""

from layoutbridge import dtypes
from layoutbridge.layout import TensorSpec, compact_strides
from layoutbridge.planning.cuda import CudaModel
from layoutbridge.planning.cuda_device import CudaDevice
from layoutbridge.planning.planner import schedule
from layoutbridge.planning.problem import Settings, pose


def spec(shape, dtype, strides=None, **fields):
    strides = compact_strides(shape) if strides is None else strides
    return TensorSpec(shape, strides, dtypes.named(dtype), "cuda:0", **fields)


def schedule_on(form, *operands, settings=None, **device):
    problem = pose(form, operands, {}, settings or Settings())
    return schedule(problem, CudaModel(CudaDevice(**device)))
