"""Chooses the loops and branches that kernels run whole. XLA steers the others around kernels."""

import math
from collections.abc import Iterator

from jax.extend.core import Jaxpr, JaxprEqn

from fusedsl.errors import Refusal
from fusedsl.frontend.importer import ImportedJaxpr, import_alone, regions_in
from fusedsl.ir.control_flow import LoopOp, RegionOp, nested_exprs
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.matmul import is_matmul, sides_of
from fusedsl.ir.nodes import XlaOp
from fusedsl.loops.independence import is_free
from fusedsl.loops.plan import LoopPlan, Strategy, plan_loops, trips_of
from fusedsl.loops.rewrites import prepare_regions
from fusedsl.machine.cost import LEAST_COPY, LEAST_SAVING
from fusedsl.machine.facts import Execution, Target
from fusedsl.placement.sides import xla_side
from fusedsl_primitives import flat_bodies, is_rematerialized, is_strict

LARGE_MATMUL = 2**17  # multiply-adds. Kernels lead clearly at 32^3, and tie at 64^3.
_OPERATIONS_PER_LAUNCH = 4  # that XLA fuses in a small body; a guess from the benchmark's loops
_SUMS = frozenset({"dot_general", "reduce_sum", "reduce_prod", "cumsum", "cumprod"})
_EXTREMA = frozenset(
    {"max", "min", "reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"}
)


def choose_loops(jaxpr: Jaxpr, target: Target, strict: bool, runs: int) -> set[int]:
    """Return the positions of the regions to import, in a jaxpr that `runs` so often a call."""
    if target.execution is not Execution.VECTOR_LOOPS:
        return set()
    eqns = {position: jaxpr.eqns[position] for position in regions_in(jaxpr)}
    return {n for n, eqn in eqns.items() if _is_better_whole(eqn, target, strict, runs)}


def suits_a_loop_kernel(body: ImportedJaxpr, target: Target) -> bool:
    """Tell whether the loop around a body that is being differentiated will likely be a kernel.

    Then none of the body is XLA's, and the backward loop may rematerialize any of it.
    """
    is_left = any(isinstance(x, XlaOp) or _is_large_matmul(x) for x in body.all_exprs)
    return target.execution is Execution.VECTOR_LOOPS and not is_left


def _is_better_whole(eqn: JaxprEqn, target: Target, strict: bool, runs: int) -> bool:
    if isinstance(alone := import_alone(eqn), Refusal) or _needs_usual_order(eqn):
        return False
    fusion = prepare_regions(alone)
    exprs, plan = list(nested_exprs(fusion.exprs())), plan_loops(fusion, target)
    if plan.strategy is Strategy.PHASES or any(_is_for_library(x, plan, target) for x in exprs):
        return False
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


def _is_large_matmul(expr: Expr) -> bool:
    return is_matmul(expr) and expr.inputs[0].size >= LARGE_MATMUL


def _is_for_library(expr: Expr, plan: LoopPlan, target: Target) -> bool:
    """Tell whether a matmul needs packed panels, or all threads, which a loop's kernel lacks."""
    if not is_matmul(expr) or math.prod(sides := sides_of(expr)) < LARGE_MATMUL:
        return False
    smaller = sides[2] * min(sides[:2]) * expr.output.dtype.itemsize
    return plan.strategy is not Strategy.BLOCKS or 2 * smaller > target.fast_memory


def _needs_usual_order(region: JaxprEqn) -> bool:
    """Tell whether a rematerialized sum may be compared with an extremum that was saved.

    The two loops of a gradient could sum it in different orders. The forward one shows by an
    extremum that is not rematerialized, and the backward one by the comparison.
    """
    eqns = [x for x in _nested_eqns(region) if getattr(x.invars[0].aval, "dtype", None) in FLOATS]
    if not any(eqn.primitive.name in _SUMS and is_rematerialized(eqn) for eqn in eqns):
        return False
    saved = any(x.primitive.name in _EXTREMA and not is_rematerialized(x) for x in eqns)
    return saved or any(eqn.primitive.name == "eq" for eqn in eqns)


def _nested_eqns(region: JaxprEqn) -> Iterator[JaxprEqn]:
    for eqn in (eqn for body in flat_bodies(region) for eqn in body.jaxpr.eqns if eqn.invars):
        yield eqn
        yield from _nested_eqns(eqn)
