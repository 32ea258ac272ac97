"""Import rules that make loops of `cumlogsumexp` and of linear recurrences, for a CPU.

    linear_recurrence(a, b, axis=1)     ->     scan(y = a * y + b, 0, (a.T, b.T)).T

A loop is a few nodes at any length, where the forms in `scans.py` are hundreds. A long axis with
too few systems beside it for a vector is cut into blocks, and these are the systems: one loop finds
their totals, a short one scans those, and a third takes each block on from the total before it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fusedsl.frontend.rules import REGION_RULES, Imported
from fusedsl.frontend.scans import (
    gap_to_peak,
    in_blocks,
    joined_blocks,
    totals_before,
    widened_float,
)
from fusedsl.ir.control_flow import ScanOp, Subgraph
from fusedsl.ir.dtypes import BOOL, I32
from fusedsl.ir.fusion import Fusion, FusionGuard, TensorType
from fusedsl.ir.tensor import TensorView, add_input, define
from fusedsl.ops.creation import constant, iota
from fusedsl.ops.elementwise import apply, convert, where
from fusedsl.ops.reductions import reduce
from fusedsl.ops.views import broadcast_to, flip, transpose

Tensors = Sequence[TensorView]
Step = Callable[..., Tensors]  # takes the carries and the rows; gives the carries and one row

_FEWEST_SYSTEMS, _SHORTEST_IN_BLOCKS = 8, 256
_VECTOR = 16  # elements. A block is an odd number of these, so that blocks share no set of a cache.
_NEARLY_ONE = -0.5  # the logarithm of a factor, above which it is taken as 1 and a small change


def _log_sum_exp(x: TensorView, *, axis: int, reverse: bool) -> TensorView:
    wide = widened_float(x)
    zero = constant(0, wide.dtype)
    firsts = [constant(-np.inf, wide.dtype), zero, zero]
    if (block := _block_length(x, axis)) is None:
        return convert(_loop(_log_step, firsts, [wide], axis, reverse)[-1], x.dtype)
    if reverse:
        return flip(_log_sum_exp(flip(x, axis), axis=axis, reverse=False), axis)
    blocks = in_blocks(wide, axis, block, firsts[0])
    peaks, others, *_ = _loop(_log_step, firsts, [blocks], axis + 1)
    totals = _loop(_log_step, firsts, [peaks + apply("log1p", others)], axis)[-1]
    starts = [totals_before(totals, axis, firsts[0]), zero, zero]
    results = _loop(_log_step, starts, [blocks], axis + 1)[-1]
    return convert(joined_blocks(results, axis, x.sizes[axis]), x.dtype)


def _log_step(peak: TensorView, others: TensorView, lost: TensorView, x: TensorView) -> Tensors:
    """Carry the maximum so far, and the sum of all other terms, relative to it."""
    gap = gap_to_peak(peak, x)
    others, lost = _scale_and_add(
        others, lost, apply("min", gap, 0), apply("exp", -apply("abs", gap))
    )
    peak = apply("max", peak, x)
    return peak, others, lost, peak + apply("log1p", others)


def _linear_recurrence(
    factors: TensorView, terms: TensorView, *, axis: int, reverse: bool, is_log: bool
) -> TensorView:
    step, zero = partial(_linear_step, is_log), constant(0, terms.dtype)
    firsts = [zero, zero, constant(False, BOOL)]
    if (block := _block_length(terms, axis)) is None:
        return _loop(step, firsts, [factors, terms], axis, reverse)[-1]
    if reverse:
        turned = flip(factors, axis), flip(terms, axis)
        return flip(_linear_recurrence(*turned, axis=axis, reverse=False, is_log=is_log), axis)
    blocks = [in_blocks(x, axis, block, zero) for x in (factors, terms)]
    wholes = reduce("add" if is_log else "mul", blocks[0], axis + 1)
    totals = _loop(step, firsts, [wholes, _loop(step, firsts, blocks, axis + 1)[0]], axis)[-1]
    starts = [totals_before(totals, axis, zero), zero, iota(totals.shape, axis, I32) > 0]
    return joined_blocks(_loop(step, starts, blocks, axis + 1)[-1], axis, terms.sizes[axis])


def _linear_step(is_log: bool, *values: TensorView) -> Tensors:
    total, lost, is_later, factor, term = values
    factor = where(is_later, factor, 0)  # the first is not used, and may be infinite
    if is_log:
        total, lost = _scale_and_add(total, lost, factor, term)
    else:
        total, lost = _add(factor * total, term + _if_finite(factor * lost))
    return total, lost, constant(True, BOOL, is_later.shape), total


def _scale_and_add(
    total: TensorView, lost: TensorView, log: TensorView, term: TensorView
) -> Tensors:
    """Return `exp(log) * (total + lost) + term`, and what its rounding lost."""
    is_near = log > _NEARLY_ONE
    factor = where(is_near, apply("expm1", log), apply("exp", log))
    kept, late = where(is_near, total, 0), where(is_near, _if_finite(lost), 0)
    return _add(kept, factor * total + (term + late))


def _add(total: TensorView, term: TensorView) -> Tensors:
    """Return a sum and what its rounding lost. With Kahan's method, no error grows with steps."""
    new = total + term
    return new, term - (new - total)


def _if_finite(lost: TensorView) -> TensorView:
    return where(apply("is_finite", lost), lost, 0)


def _block_length(x: TensorView, axis: int) -> int | None:
    length = x.sizes[axis]
    if length < _SHORTEST_IN_BLOCKS or not 0 < x.size < _FEWEST_SYSTEMS * length:
        return None
    return _VECTOR * (math.isqrt(length) // _VECTOR | 1)


def _loop(step: Step, firsts: Tensors, rows: Tensors, axis: int, reverse: bool = False) -> Tensors:
    """Run `step` along an axis of `rows`. Return the last carries, and the rows that it made."""
    order = [axis, *(own for own in range(rows[0].ndim) if own != axis)]
    stacks = [transpose(x, order) for x in rows]
    length, shape, body = stacks[0].shape[0], stacks[0].shape[1:], Fusion("step")
    given = [add_input(body, TensorType(shape, x.dtype)) for x in (*firsts, *stacks)]
    with FusionGuard(body):
        body.outputs += step(*given)
    operands = (*(broadcast_to(first, shape) for first in firsts), *stacks)
    *lasts, made = define(ScanOp(operands, (Subgraph(body),), 0, len(firsts), length, reverse))
    return *lasts, transpose(made, np.argsort(order).tolist())


STEPWISE_RULES: dict[str, Callable[..., Imported]] = {
    "cumlogsumexp": _log_sum_exp,
    "linear_recurrence": _linear_recurrence,
}
REGION_RULES.update(STEPWISE_RULES)
