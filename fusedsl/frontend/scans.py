"""Import rules for cumulative reductions, and for argmax and argmin.

A scan is views and arithmetic on short blocks: the scan within each block, combined with a shorter
scan of the blocks' totals. As in XLA, the sums form a tree, so errors grow with the log of the
length. With blocks of two:

    cumsum([a, b, c, d])  ->  [0, 0, a + b, a + b] + [a, a + b, c, c + d]

A linear recurrence is the same scan, over the pairs of a factor and a term. `cumlogsumexp` is a
`cummax` and such a recurrence. On a CPU, loops mostly take these two: see `stepwise.py`.
"""

from functools import partial

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.frontend.movement import Integers
from fusedsl.frontend.rules import RULES, imports
from fusedsl.ir.dtypes import FLOATS, I32, DType, widened
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Pad
from fusedsl.ops.creation import constant, iota
from fusedsl.ops.elementwise import apply, convert, where
from fusedsl.ops.reductions import arg_extremum, reduce
from fusedsl.ops.views import broadcast_to, expand_dims, flip, reshape, slice_along, view

# Work grows with the block. Along the last axis, a block fills a vector.
BLOCK_ALONG_VECTORS, BLOCK_ACROSS_VECTORS = 16, 8


def _cumulative(operation: str, x: TensorView, *, axis: int, reverse: bool) -> TensorView:
    if reverse:
        return flip(_cumulative(operation, flip(x, axis), axis=axis, reverse=False), axis)
    identity, wide = BinaryReduction(operation, x.dtype).identity[0]
    if x.size == 0:
        return x
    totals = _scan(operation, convert(x, wide), axis, constant(identity, wide))
    if operation == "add" and wide in FLOATS and 1 < x.sizes[axis] <= _block_length(x, axis):
        totals += 0  # a sum is never -0.0; in a longer scan, the blocks before see to that
    return convert(totals, x.dtype)


def _block_length(x: TensorView, axis: int) -> int:
    return BLOCK_ALONG_VECTORS if axis == x.ndim - 1 else BLOCK_ACROSS_VECTORS


def _scan(operation: str, x: TensorView, axis: int, identity: TensorView) -> TensorView:
    length, block = x.sizes[axis], _block_length(x, axis)
    if length <= block:
        return _scan_within_block(operation, x, axis, identity)
    blocks = in_blocks(x, axis, block, identity)
    totals = _scan(operation, reduce(operation, blocks, axis + 1), axis, identity)
    before = expand_dims(totals_before(totals, axis, identity), axis + 1)
    result = apply(operation, before, _scan_within_block(operation, blocks, axis + 1, identity))
    return joined_blocks(result, axis, length)


def _scan_within_block(
    operation: str, x: TensorView, axis: int, identity: TensorView
) -> TensorView:
    position = iota(x.shape, axis, I32)
    total = broadcast_to(slice_along(x, axis, 0, 1), x.shape)
    for step in range(1, x.sizes[axis]):
        term = where(position >= step, slice_along(x, axis, step, step + 1), identity)
        total = apply(operation, total, term)
    return total


@imports("cumlogsumexp")
def _log_sum_exp(x: TensorView, *, axis: int, reverse: bool) -> TensorView:
    """Add to the maximum so far the `log1p` of all other terms, relative to it."""
    if reverse:
        return flip(_log_sum_exp(flip(x, axis), axis=axis, reverse=False), axis)
    if x.size == 0:
        return x
    wide = widened_float(x)
    lowest = constant(-np.inf, wide.dtype)
    peaks = _scan("max", wide, axis, lowest)
    gaps = gap_to_peak(totals_before(peaks, axis, lowest), wide)
    # A new maximum scales the terms so far, and the old maximum becomes one of them.
    others = _recur(apply("min", gaps, 0), apply("exp", -apply("abs", gaps)), axis, is_log=True)
    return convert(peaks + apply("log1p", others), x.dtype)


def widened_float(x: TensorView) -> TensorView:
    if x.dtype not in FLOATS:
        raise FusionError(f"cumlogsumexp does not take {x.dtype}")
    return convert(x, widened(x.dtype))


def gap_to_peak(peak: TensorView, x: TensorView) -> TensorView:
    """Subtract `x` from the maximum before it. After `inf - inf`, the maximum alone decides."""
    gap = peak - x
    return where(apply("eq", gap, gap), gap, -np.inf)


@imports("linear_recurrence")
def _linear_recurrence(
    factors: TensorView, terms: TensorView, *, axis: int, reverse: bool, is_log: bool
) -> TensorView:
    if terms.size == 0:
        return terms
    if reverse:
        return flip(_recur(flip(factors, axis), flip(terms, axis), axis, is_log), axis)
    return _recur(factors, terms, axis, is_log)


def _recur(factors: TensorView, terms: TensorView, axis: int, is_log: bool) -> TensorView:
    """Return `y`, where `y[i] = factors[i] * y[i - 1] + terms[i]` and `y[0] = terms[0]`."""
    length, block, zero = terms.sizes[axis], _block_length(terms, axis), constant(0, terms.dtype)
    if length <= block:
        scales = apply("exp", factors) if is_log else factors
        return _recur_within_block(scales, terms, slice_along(terms, axis, 0, 1), axis)
    # Nothing comes before the first block, and its zero must not meet an infinity.
    factors = where(iota(terms.shape, axis, I32) > 0, factors, zero)
    factors, terms = (in_blocks(x, axis, block, zero) for x in (factors, terms))
    scales, inner = apply("exp", factors) if is_log else factors, axis + 1
    steps = [[slice_along(x, inner, n, n + 1) for x in (scales, terms)] for n in range(block)]
    own = steps[0][1]
    for scale, term in steps[1:]:
        own = scale * own + term
    whole = reduce("add" if is_log else "mul", factors, inner)
    ends = _recur(whole, reshape(own, whole.shape), axis, is_log)
    first = steps[0][0] * expand_dims(totals_before(ends, axis, zero), inner) + steps[0][1]
    return joined_blocks(_recur_within_block(scales, terms, first, inner), axis, length)


def _recur_within_block(
    factors: TensorView, terms: TensorView, first: TensorView, axis: int
) -> TensorView:
    position, total = iota(terms.shape, axis, I32), broadcast_to(first, terms.shape)
    for step in range(1, terms.sizes[axis]):
        factor, term = (slice_along(x, axis, step, step + 1) for x in (factors, terms))
        total = where(position >= step, factor * total + term, total)
    return total


def in_blocks(x: TensorView, axis: int, block: int, fill: TensorView) -> TensorView:
    """Make two axes of one. The last block is filled up."""
    whole = _pad_along(x, axis, 0, -x.sizes[axis] % block, fill)
    return reshape(whole, (*x.shape[:axis], -1, block, *x.shape[axis + 1 :]))


def joined_blocks(blocks: TensorView, axis: int, length: int) -> TensorView:
    whole = reshape(blocks, (*blocks.shape[:axis], -1, *blocks.shape[axis + 2 :]))
    return slice_along(whole, axis, 0, length)


def totals_before(totals: TensorView, axis: int, identity: TensorView) -> TensorView:
    return _pad_along(totals, axis, 1, -1, identity)


def _pad_along(x: TensorView, axis: int, before: int, after: int, fill: TensorView) -> TensorView:
    widths = tuple((before, after, 0) if a == axis else (0, 0, 0) for a in range(x.ndim))
    return view(Pad(widths), x, fill)


def _arg_reduce(operation: str, x: TensorView, *, axes: Integers, index_dtype: DType) -> TensorView:
    axis, dtype = int(axes[0]), np.dtype(index_dtype)
    if x.shape[axis] == 1:
        return constant(0, dtype, x.shape[:axis] + x.shape[axis + 1 :])
    return arg_extremum(operation, x, axis, dtype)


_CUMULATIVE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
RULES.update({f"cum{name}": partial(_cumulative, op) for name, op in _CUMULATIVE.items()})
RULES.update({f"arg{op}": partial(_arg_reduce, op) for op in ("max", "min")})
