"""Import rules for cumulative reductions, and for argmax and argmin.

A scan is views and arithmetic on short blocks: the scan within each block, combined with a shorter
scan of the blocks' totals. As in XLA, the sums form a tree, so errors grow with the log of the
length. With blocks of two:

    cumsum([a, b, c, d])  ->  [0, 0, a + b, a + b] + [a, a + b, c, c + d]
"""

from functools import partial

import numpy as np

from fusedsl.frontend.movement import Integers
from fusedsl.frontend.rules import RULES
from fusedsl.ir.dtypes import FLOATS, I32, DType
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
    whole = _pad_along(x, axis, 0, -length % block, identity)
    blocks = reshape(whole, (*x.shape[:axis], -1, block, *x.shape[axis + 1 :]))
    totals = _scan(operation, reduce(operation, blocks, axis + 1), axis, identity)
    before = expand_dims(_pad_along(totals, axis, 1, -1, identity), axis + 1)
    result = apply(operation, before, _scan_within_block(operation, blocks, axis + 1, identity))
    return slice_along(reshape(result, whole.shape), axis, 0, length)


def _scan_within_block(
    operation: str, x: TensorView, axis: int, identity: TensorView
) -> TensorView:
    position = iota(x.shape, axis, I32)
    total = broadcast_to(slice_along(x, axis, 0, 1), x.shape)
    for step in range(1, x.sizes[axis]):
        term = where(position >= step, slice_along(x, axis, step, step + 1), identity)
        total = apply(operation, total, term)
    return total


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
