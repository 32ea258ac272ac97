"""Chooses the loops and branches that kernels run whole. XLA steers the others around kernels."""

import math
from collections.abc import Iterable, Iterator

from jax.extend.core import Jaxpr, JaxprEqn

from fusedsl.errors import Refusal
from fusedsl.frontend.equations import elements
from fusedsl.frontend.importer import ImportedJaxpr, cumulative_in, import_alone, regions_in
from fusedsl.ir.control_flow import LoopOp, RegionOp, nested_exprs
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.matmul import is_matmul, sides_of
from fusedsl.ir.nodes import ReductionOp, XlaOp
from fusedsl.loops.independence import is_free
from fusedsl.loops.plan import SHORT_SUM, LoopPlan, Strategy, cost_of, plan_loops, trips_of
from fusedsl.loops.rewrites import prepare_regions
from fusedsl.loops.straight_code import find_straight_code
from fusedsl.machine.cost import LEAST_COPY, LEAST_SAVING, MODEL_ERROR, Work, seconds
from fusedsl.machine.facts import Execution, Target
from fusedsl.placement.sides import xla_side
from fusedsl.support import limits
from fusedsl_primitives import (
    bytes_of,
    carries_of,
    flat_bodies,
    is_rematerialized,
    is_repeated_by_choice,
    is_strict,
)

LARGE_MATMUL = 2**17  # multiply-adds. Kernels lead clearly at 32^3, and tie at 64^3.
_OPERATIONS_PER_LAUNCH = 4  # that XLA fuses in a small body; a guess from the benchmark's loops
_LEAST_STEPWISE = 64  # elements. XLA takes about as long for these as a kernel's launch does.
_LARGEST_STACK = 4  # times a processor's cache, for one block. The next cache takes the rest.
_SUMS = frozenset({"dot_general", "reduce_sum", "reduce_prod", "cumsum", "cumprod", "cumlogsumexp"})
_EXTREMA = frozenset(
    {"max", "min", "reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"}
)


def choose_loops(jaxpr: Jaxpr, target: Target, strict: bool, runs: int) -> set[int]:
    """Return the positions of the regions to import, in a jaxpr that `runs` so often a call."""
    if not target.has_scratch:  # the arrays of a loop may need addresses
        return set()
    whole = {n for n in regions_in(jaxpr) if _is_better_whole(jaxpr, n, target, strict, runs)}
    return whole | {n for n in cumulative_in(jaxpr) if _is_better_stepwise(jaxpr, n, target)}


def _is_better_stepwise(jaxpr: Jaxpr, position: int, target: Target) -> bool:
    """Tell whether to make a loop of a cumulative operation. Only its shape may decide."""
    size = elements(jaxpr.eqns[position].outvars[0].aval)
    if target.execution is not Execution.VECTOR_LOOPS or size < _LEAST_STEPWISE:
        return False
    return not isinstance(import_alone(jaxpr, position), Refusal)


def straight_code_in(imported: ImportedJaxpr, target: Target) -> set[int]:
    """Return the positions of the equations in the pieces of small code that become one call."""
    members = {x for group in find_straight_code(imported.fusion, target) for x in group.members}
    if not members or needs_usual_order(imported.jaxpr.eqns):
        return set()
    return {n for n, exprs in enumerate(imported.exprs) if exprs and members.issuperset(exprs)}


def find_cheap_loops(jaxpr: Jaxpr, target: Target) -> list[int]:
    """List the scans that a backward pass should run again, in place of saving their stacks.

    It then runs each block of systems forward and backward in turn, and the stacks stay in cache.
    """
    if target.execution is not Execution.VECTOR_LOOPS:
        return []
    return [n for n in regions_in(jaxpr) if _is_cheap_to_repeat(jaxpr, n, target)]


def _is_cheap_to_repeat(jaxpr: Jaxpr, position: int, target: Target) -> bool:
    eqn = jaxpr.eqns[position]
    stacked = sum(bytes_of(var.aval) for var in eqn.outvars[len(carries_of(eqn)) :])
    if eqn.primitive.name != "scan" or stacked <= target.processors * target.fast_memory:
        return False
    if isinstance(alone := import_alone(jaxpr, position), Refusal):
        return False
    plan = plan_loops(fusion := prepare_regions(alone), target)
    if not all(map(_has_one_order, nested_exprs(fusion.exprs()))):
        return False
    saving = seconds(Work(2 * stacked, footprint=math.inf), target)
    stays_near = stacked <= _LARGEST_STACK * plan.blocks * target.fast_memory
    # Since it spares memory too, it gets the benefit of the doubt.
    return plan.blocks > 1 and stays_near and plan.seconds < MODEL_ERROR * saving


def _has_one_order(expr: Expr) -> bool:
    """Tell whether `expr` gives the same bits under every plan."""
    if not isinstance(expr, ReductionOp) or expr.monoid.name in ("max", "min"):
        return True
    is_short = len(expr.axes) == 1 and expr.inputs[0].size <= SHORT_SUM * expr.output.size
    return expr.output.dtype not in FLOATS or (is_short and not is_matmul(expr))


def suits_a_loop_kernel(body: ImportedJaxpr, target: Target) -> bool:
    """Tell whether the loop around a body that is being differentiated will likely be a kernel.

    Then none of the body is XLA's, and the backward loop may rematerialize any of it.
    """
    is_left = any(isinstance(x, XlaOp) or _is_large_matmul(x) for x in body.all_exprs)
    return target.execution is Execution.VECTOR_LOOPS and not is_left


def _is_better_whole(jaxpr: Jaxpr, position: int, target: Target, strict: bool, runs: int) -> bool:
    eqn, alone = jaxpr.eqns[position], import_alone(jaxpr, position)
    if isinstance(alone, Refusal) or needs_usual_order(_nested_eqns(eqn)):
        return False
    if is_repeated_by_choice(eqn):  # both passes must get the same bits
        return True
    fusion = prepare_regions(alone)
    exprs, plan = list(nested_exprs(fusion.exprs())), plan_loops(fusion, target)
    if len(exprs) > limits.LOOP_OPERATIONS or any(_is_for_library(x, plan, target) for x in exprs):
        return False
    if target.execution is Execution.BLOCK_TILES:
        has_loop = any(isinstance(expr, LoopOp) for expr in exprs)
        return has_loop and plan.seconds + target.speeds.launch_seconds < _seconds_by_steps(
            fusion, target
        )
    if not any(isinstance(expr, LoopOp) for expr in exprs):  # a branch around large arrays is free
        is_small = all(
            x.size <= LEAST_COPY for expr in exprs for x in (*expr.inputs, *expr.outputs)
        )
        if not is_small:
            return False
    launches = runs * _count_operations(fusion) / _OPERATIONS_PER_LAUNCH
    saving = launches * xla_side(target).launch_seconds + runs * plan.seconds / 2
    return strict or is_strict(eqn) or saving >= LEAST_SAVING


def _count_operations(fusion: Fusion) -> int:
    """Count the operations that run in one call. Steering a region takes XLA a few launches."""
    total = 0
    for expr in fusion.exprs():
        if isinstance(expr, RegionOp):
            each = 3 * _OPERATIONS_PER_LAUNCH + max(map(_count_operations, expr.bodies))
            total += each * (trips_of(expr) if isinstance(expr, LoopOp) else 1)
        else:
            total += not is_free(expr)
    return total


def _seconds_by_steps(fusion: Fusion, target: Target) -> float:
    """Estimate the least that a GPU takes if XLA steers: a launch, at least, for each step."""
    total, operations = target.speeds.launch_seconds, 0
    for expr in fusion.exprs():
        if isinstance(expr, RegionOp):
            each = max(_seconds_by_steps(body, target) for body in expr.bodies)
            total += each * (trips_of(expr) if isinstance(expr, LoopOp) else 1)
        elif not is_free(expr):
            cost = cost_of(expr)
            operations += (
                cost * (expr.inputs[0] if isinstance(expr, ReductionOp) else expr.output).size
            )
    moved = sum(x.nbytes for x in fusion.outputs if x.definition)
    return total + seconds(Work(2 * moved, operations), target)


def _is_large_matmul(expr: Expr) -> bool:
    return is_matmul(expr) and expr.inputs[0].size >= LARGE_MATMUL


def _is_for_library(expr: Expr, plan: LoopPlan, target: Target) -> bool:
    """Tell whether a matmul needs packed panels, or all threads, which a loop's kernel lacks."""
    if not is_matmul(expr) or math.prod(sides := sides_of(expr)) < LARGE_MATMUL:
        return False
    if plan.strategy is Strategy.PHASES:  # a matrix times a vector is a reduction like any other
        return min(sides) > 1
    if target.execution is Execution.BLOCK_TILES:  # it belongs on tensor cores
        return True
    smaller = sides[2] * min(sides[:2]) * expr.output.dtype.itemsize
    return plan.blocks == 1 or 2 * smaller > target.fast_memory


def needs_usual_order(equations: Iterable[JaxprEqn]) -> bool:
    """Tell whether a rematerialized sum may be compared with an extremum that was saved.

    The two passes of a gradient could sum it in different orders. The forward one shows by an
    extremum that is not rematerialized, and the backward one by the comparison.
    """
    eqns = [x for x in equations if x.invars and getattr(x.invars[0].aval, "dtype", 0) in FLOATS]
    if not any(eqn.primitive.name in _SUMS and is_rematerialized(eqn) for eqn in eqns):
        return False
    saved = any(x.primitive.name in _EXTREMA and not is_rematerialized(x) for x in eqns)
    return saved or any(eqn.primitive.name == "eq" for eqn in eqns)


def _nested_eqns(region: JaxprEqn) -> Iterator[JaxprEqn]:
    for eqn in (eqn for body in flat_bodies(region) for eqn in body.jaxpr.eqns):
        yield eqn
        yield from _nested_eqns(eqn)
