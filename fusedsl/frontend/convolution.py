"""The import rule for depthwise convolutions, which reuse too little data to be matmuls.

A tap is one position in the window. The result is a sum over taps of shifted views:

    conv(x, [a, b, c])  ->  x[:-2] * a + x[1:-1] * b + x[2:] * c
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from fusedsl.errors import Refusal
from fusedsl.frontend.movement import Integers
from fusedsl.frontend.rules import Imported, imports
from fusedsl.frontend.windows import MOST_TAPS, Sliding, combine_all
from fusedsl.ir.dtypes import widened
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Concatenate, Slice, Window
from fusedsl.ops.elementwise import convert
from fusedsl.ops.indexing import index
from fusedsl.ops.reductions import reduce
from fusedsl.ops.views import broadcast_in_dim, reshape, transpose, view

MOST_CHANNELS = 4  # in one group, its inputs times its outputs
_ALL = slice(None)


@imports("conv_general_dilated")
def _convolve(
    x: TensorView,
    kernel: TensorView,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: Integers,
    padding: Sequence[Integers],
    lhs_dilation: Integers,
    rhs_dilation: Integers,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: Any,
    precision: Any,  # sums of plain products meet the highest
) -> Imported:
    dtype = x.dtype if preferred_element_type is None else np.dtype(preferred_element_type)
    x_spec, kernel_spec, result_spec = dimension_numbers
    wide, groups = widened(dtype), feature_group_count * batch_group_count
    x = _split_groups(convert(x, wide), x_spec, (batch_group_count, feature_group_count))
    kernel = _split_groups(convert(kernel, wide), kernel_spec, (groups, 1))
    # Both are now (batch or output, space..., input, group).
    batch, inputs, outputs, window = x.sizes[0], x.sizes[-2], kernel.sizes[0], kernel.sizes[1:-2]
    sliding = Sliding.of(
        window_dimensions=(1, *window, 1, 1),
        window_strides=(1, *window_strides, 1, 1),
        padding=((0, 0), *padding, (0, 0), (0, 0)),
        base_dilation=(1, *lhs_dilation, 1, 1),
        window_dilation=(1, *rhs_dilation, 1, 1),
    )
    positions = math.prod(sliding.output_shape(sliding.pad(x, 0))[1:-2])
    if 0 in (x.size, kernel.size, positions):
        return Refusal("it is empty", "nothing: it takes no time")
    if sliding.size <= MOST_TAPS and inputs * outputs <= MOST_CHANNELS:
        result = _sum_of_taps(x, kernel, sliding)
    elif positions <= MOST_TAPS and batch * outputs <= MOST_CHANNELS:  # a kernel's gradient
        result = _sum_for_each_position(x, kernel, sliding)
    else:
        return Refusal(
            "it is a contraction, which XLA's libraries do faster",
            "nothing: only depthwise convolutions have a kernel",
        )
    merged = reshape(result, (*result.shape[:-2], groups * outputs))
    return convert(transpose(merged, np.argsort(_features_last(result_spec)).tolist()), dtype)


def _features_last(spec: Integers) -> list[int]:
    return [spec[0], *spec[2:], spec[1]]


def _split_groups(x: TensorView, spec: Integers, groups: tuple[int, int]) -> TensorView:
    """Return `x` as (first, space..., second, group), given how many `groups` those two have."""
    x = transpose(x, _features_last(spec))
    first, *space, second = x.sizes
    x = reshape(x, (groups[0], first // groups[0], *space, groups[1], second // groups[1]))
    x = transpose(x, [*range(1, x.ndim - 2), x.ndim - 1, 0, x.ndim - 2])
    return reshape(x, (*x.shape[:-2], math.prod(groups)))


def _sum_of_taps(x: TensorView, kernel: TensorView, sliding: Sliding) -> TensorView:
    """Convolve by adding up the taps. The result is (batch, space..., group, output)."""
    terms, last = [], x.ndim - 1
    for offset, tap in zip(np.ndindex(kernel.sizes[1:-2]), sliding.taps(x, 0), strict=True):
        shape = (*tap.shape[:-2], tap.shape[-1], kernel.shape[0])
        for channel in range(x.sizes[-2]):
            weights = index(kernel, (_ALL, *offset, channel, _ALL))
            values = broadcast_in_dim(index(tap, (..., channel, _ALL)), shape, range(last))
            terms.append(values * broadcast_in_dim(weights, shape, [last, last - 1]))
    return combine_all("add", terms)


def _sum_for_each_position(x: TensorView, kernel: TensorView, sliding: Sliding) -> TensorView:
    """Convolve by one reduction for each output position. The reductions share one pass."""
    padded, window, rank = sliding.pad(x, 0), sliding.window, x.ndim
    positions = sliding.output_shape(padded)[1:-2]
    # Window offsets and output positions swap roles.
    swapped = Window((1, *positions, 1, 1), window.dilations, window.strides)
    shape = (x.shape[0], *kernel.shape[1:], kernel.shape[0])
    weights, sums = broadcast_in_dim(kernel, shape, [rank, *range(1, rank)]), []
    for tap in Sliding(swapped, sliding.padding).taps(x, 0):
        tap = view(Slice((0,) * rank, shape[:-1], (1,) * rank), tap)
        products = broadcast_in_dim(tap, shape, range(rank)) * weights
        total = reduce("add", products, range(1, rank - 1))
        sums.append(reshape(total, (total.shape[0], 1, *total.shape[1:])))
    return reshape(view(Concatenate(1), *sums), (x.shape[0], *positions, *shape[-2:]))
