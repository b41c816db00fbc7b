"""A ragged or a gathered call as a problem, and that problem's steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from types import ModuleType

from layoutbridge.core.imports import load
from layoutbridge.core.layout import CPU, TensorSpec
from layoutbridge.errors import DeviceError, DTypeError, ShapeError
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.contraction import _second_pass
from layoutbridge.planning.groups import MOST_GROUPS, Grouped, Grouping, product_of
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.modes import Contraction, Term, terms_of
from layoutbridge.planning.routes import Model
from layoutbridge.planning.schedule import Schedule, scale_of, schedule
from layoutbridge.planning.staging import rounding_obstacle, staged_out
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.operands import Operand, Role
from layoutbridge.problem.problem import Form, Problem, pose
from layoutbridge.problem.settings import Factor, Settings

# The modes of matmul, and that of the groups.
M, K, N, G = range(4)
_MODES = {
    Grouping.ROWS: ((M, K), (G, K, N), (G,)),
    Grouping.TERMS: ((M, K), (K, N), (G,)),
    Grouping.INDEX: ((M, K), (G, K, N), (M,)),
}
# A loop in Python over more groups than this takes long enough to repay a compiler.
FEW_GROUPS = 16


def grouping_of(gathers: bool, a: Shape, b: Shape, groups: Shape) -> Grouping:
    """Check the three shapes."""
    grouping = Grouping.INDEX if gathers else Grouping.TERMS if len(b) == 2 else Grouping.ROWS
    name = grouping.argument
    if len(a) != 2 or len(b) != len(_MODES[grouping][1]):
        wanted = "(groups, k, n)" if gathers else "(groups, k, n) or (k, n)"
        raise ShapeError(
            f"{grouping.function} takes a of shape (m, k) and b of shape {wanted}, "
            f"but they have shapes {a} and {b}."
        )
    if a[1] != b[-2]:
        raise ShapeError(
            f"a (shape {a}) has {a[1]} columns but b (shape {b}) has {b[-2]} rows. "
            "They must be equal; one operand may need transposing."
        )
    if len(groups) != 1:
        raise ShapeError(f"{name} has shape {groups}, but must be a vector.")
    if grouping is not Grouping.TERMS and groups[0] != (a[0] if gathers else b[0]):
        each = f"row of a (shape {a})" if gathers else f"matrix of b (shape {b})"
        raise ShapeError(f"{name} has {groups[0]} entries. Pass one for each {each}.")
    if (count := b[0] if gathers else groups[0]) > MOST_GROUPS:
        raise ShapeError(f"There are {count:,} groups, and the limit is {MOST_GROUPS:,}.")
    if gathers and a[0] and not count:
        raise ShapeError(f"b (shape {b}) has no matrix for index to choose.")
    return grouping


def require_integers(name: str, spec: TensorSpec) -> None:
    # NumPy takes an empty list for floats.
    if (spec.dtype.kind not in "iu" and 0 not in spec.shape) or spec.negated:
        raise DTypeError(f"{name} is {spec}, but must hold plain integers. Cast it to int32.")


def pose_groups(
    gathers: bool,
    form: Form,
    factors: Sequence[TensorSpec],
    keyed: Mapping[str, TensorSpec],
    settings: Settings,
    same_memory: bool = False,
) -> Problem:
    """Like ``pose``. The third factor is the sizes or the index, which may be on the host."""
    a, b, groups = factors
    grouping = grouping_of(gathers, a.shape, b.shape, groups.shape)
    name, modes = grouping.argument, _MODES[grouping]
    require_integers(name, groups)
    # The matmul with the same result has the same rules.
    if grouping is Grouping.TERMS:
        stand_in = b._replace(shape=(*groups.shape, *b.shape), strides=(0, *b.strides))
    else:
        stand_in = b._replace(shape=b.shape[1:], strides=b.strides[1:])
    problem = pose(None, [a, stand_in], keyed, settings)
    if groups.device not in (CPU, a.device):
        raise DeviceError(f"a is on {a.device} but {name} is on {groups.device}. Move {name}.")
    count = b.shape[0] if gathers else groups.shape[0]
    equation = problem.equation._replace(inputs=modes, extents=(*a.shape, b.shape[-1], count))
    named = zip(("a", "b", name), factors, modes, strict=True)
    operands = (*(Operand(x, Role.FACTOR, *rest) for x, *rest in named), *problem.operands[2:])  # type: ignore[arg-type]
    return problem._replace(equation=equation, operands=operands)


def grouping_in(problem: Problem) -> Grouping:
    return next(x for x, modes in _MODES.items() if modes == problem.equation.inputs)


def plan_groups(problem: Problem, model: Model) -> Schedule:
    if problem.settings.alpha == Factor.ZERO or 0 in problem.equation.extents:
        # Nothing is multiplied, so the groups make no difference.
        return schedule(problem, model)
    return schedule(problem, model, add=_add_all)


def _add_all(builder: PlanBuilder, problem: Problem) -> None:
    terms, settings = terms_of(problem), problem.settings
    a, b, groups, *_, out = terms.values()
    m, k, n, count = problem.equation.extents
    nbytes = sum(operand.spec.nbytes for operand in problem.operands)
    builder.weigh(nbytes, 2 * m * k * n)
    builder.may_compile |= count > FEW_GROUPS
    c = None if settings.beta == Factor.ZERO else terms.get("c", out)
    epilogue = problem.epilogue.map(terms.__getitem__)
    scales = scale_of(problem, 0), c, scale_of(problem, 1)
    work = Contraction(a, b, out, problem.work, *scales, epilogue)
    add = partial(_add, problem=problem, groups=groups)
    if epilogue.tensors or (epilogue and (out.negated or problem.work.is_exact)):
        _second_pass(builder, work, add)
    else:
        add(builder, work)


def _add(builder: PlanBuilder, work: Contraction, problem: Problem, groups: Term) -> None:
    with staged_out(builder, work, rounding_obstacle(work), work.work.accumulator) as staged:
        if staged.c is not None and staged.c is not staged.out:
            builder.combine([(staged.c, ONE)], staged.out)
        step = Grouped(
            product_of(builder, staged, (G,), M, N, K),
            builder.model,
            builder.settings,
            grouping=grouping_in(problem),
            groups=groups.buffer,
            groups_step=next(iter(groups.strides.values()), 0),
            groups_on_host=problem.factors[2].spec.device == CPU,
        )
        planner_for(builder.model).add_grouped(builder, step)


def planner_for(model: Model) -> ModuleType:
    """The module that gives steps of many pairs their engine."""
    folder = "cpu" if "blas" in model.backends else "gpu.triton"
    return load(f"layoutbridge.engines.{folder}.groups.plan")
