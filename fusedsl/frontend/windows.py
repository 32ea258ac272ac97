"""Import rules for pooling, its derivatives, and reductions with a given combiner.

A tap is what all windows hold at one offset. It is a shifted view, which fuses like any other:

    reduce_window_max(x, size=2, stride=2)  ->  max(x[0:-1:2], x[1::2])
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict, Unpack

import numpy as np

from fusedsl.errors import Refusal
from fusedsl.frontend.movement import Integers, integers
from fusedsl.frontend.rules import RULES, Imported, imports
from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import BOOL, I32, widened
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Pad, Slice, Window
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import apply, convert, where
from fusedsl.ops.reductions import reduce
from fusedsl.ops.views import view
from fusedsl_primitives.builtin import builtin_name

MOST_TAPS = 64
TOO_LARGE = Refusal(f"its window has more than {MOST_TAPS} elements", "pool one axis at a time")


class WindowParameters(TypedDict):
    window_dimensions: Integers
    window_strides: Integers
    padding: Sequence[Integers]
    base_dilation: NotRequired[Integers]
    window_dilation: NotRequired[Integers]


@dataclass(frozen=True)
class Sliding:
    """XLA's description of a window that slides over a padded array."""

    window: Window
    padding: Pad

    @staticmethod
    def of(**params: Unpack[WindowParameters]) -> "Sliding":
        ones = (1,) * len(params["padding"])
        dilations = params.get("window_dilation") or ones
        geometry = params["window_dimensions"], params["window_strides"], dilations
        pairs = zip(params["padding"], params.get("base_dilation") or ones, strict=True)
        widths = tuple((int(low), int(high), int(gap) - 1) for (low, high), gap in pairs)
        return Sliding(Window(*map(integers, geometry)), Pad(widths))

    @property
    def size(self) -> int:
        return math.prod(self.window.sizes)

    def pad(self, x: TensorView, fill: Any) -> TensorView:
        is_needed = any(map(any, self.padding.widths))
        return view(self.padding, x, constant(fill, x.dtype)) if is_needed else x

    def output_shape(self, padded: TensorView) -> tuple[Any, ...]:
        return self.window.result_shape([padded.shape])[: padded.ndim]

    def slices(self, padded: TensorView) -> Iterator[Slice]:
        """Yield, for each position within a window, the slice that all windows have there."""
        counts, strides = self.output_shape(padded), self.window.strides
        for offset in np.ndindex(self.window.sizes):
            starts = tuple(i * gap for i, gap in zip(offset, self.window.dilations, strict=True))
            axes = zip(starts, counts, strides, strict=True)
            stops = tuple(start + (n - 1) * step + 1 for start, n, step in axes)
            yield Slice(starts, stops, strides)

    def taps(self, x: TensorView, fill: Any) -> list[TensorView]:
        padded = self.pad(x, fill)
        if 0 in (shape := self.output_shape(padded)):
            return [constant(0, x.dtype, shape)] * self.size
        return [view(part, padded) for part in self.slices(padded)]


def combine_all(operation: str, parts: Sequence[TensorView]) -> TensorView:
    """Combine `parts` in a tree with runs of eight, so that rounding errors stay small."""
    while len(parts) > 1:
        runs = [parts[start : start + 8] for start in range(0, len(parts), 8)]
        parts = [functools.reduce(functools.partial(apply, operation), run) for run in runs]
    # A sum starts from zero, so it is never -0.0.
    return parts[0] + 0 if operation == "add" else parts[0]


def _pool(operation: str, x: TensorView, **params: Unpack[WindowParameters]) -> TensorView:
    sliding = Sliding.of(**params)
    identity, wide = BinaryReduction(operation, x.dtype).identity[0]
    if 0 < sliding.size <= MOST_TAPS:
        return convert(combine_all(operation, sliding.taps(convert(x, wide), identity)), x.dtype)
    windows = view(sliding.window, sliding.pad(x, identity))
    return reduce(operation, windows, range(x.ndim, 2 * x.ndim))


_POOLS = {"sum": "add", "max": "max", "min": "min"}
RULES.update({f"reduce_window_{name}": functools.partial(_pool, op) for name, op in _POOLS.items()})


def _combiner_of(jaxpr: Any, operands: Sequence[TensorView]) -> str | Refusal:
    """Return the associative operation that `jaxpr` applies to its two arguments."""
    match jaxpr.eqns, operands:
        case [eqn], [_, _] if set(map(id, eqn.invars)) == set(map(id, jaxpr.invars)):
            is_known = builtin_name(eqn) in ("add", "mul", "max", "min", "and", "or", "xor")
            is_known &= all(value is None for value in eqn.params.values())
            if is_known and list(map(id, eqn.outvars)) == list(map(id, jaxpr.outvars)):
                return eqn.primitive.name
    return Refusal(
        "it reduces with a function of the user's",
        "write it with sums, products, extrema or argmax",
    )


@imports("reduce_window")
def _reduce_window(
    *operands: TensorView, jaxpr: Any, consts: Any, **params: Unpack[WindowParameters]
) -> Imported:
    if isinstance(operation := _combiner_of(jaxpr, operands), Refusal):
        return operation
    return apply(operation, operands[1], _pool(operation, operands[0], **params))


@imports("reduce")
def _reduce(*operands: TensorView, jaxpr: Any, dimensions: Integers, computation: Any) -> Imported:
    if isinstance(operation := _combiner_of(jaxpr, operands), Refusal):
        return operation
    return apply(operation, operands[1], reduce(operation, operands[0], dimensions))


def _losing_value(comparison: str, x: TensorView) -> Any:
    return dtypes.lowest(x.dtype) if comparison == "ge" else dtypes.highest(x.dtype)


def _select_label(
    comparison: str,
    taps: Sequence[TensorView],
    labels: Sequence[TensorView],
    skipped: Sequence[TensorView] = (),
) -> TensorView:
    """Return the label of the tap that XLA's gradient picks: the best so far wins `comparison`.

    `skipped` says where each tap after the first is passed over. XLA's tangent may pick another of
    equal taps, since it walks a padded window in no fixed order. Ours is the gradient's transpose.
    """
    best, label = taps[0], labels[0]
    for tap, own, is_skipped in itertools.zip_longest(taps[1:], labels[1:], skipped):
        stays = apply(comparison, best, tap)
        stays = stays if is_skipped is None else stays | is_skipped
        best, label = where(stays, best, tap), where(stays, label, own)
    return label


@imports("select_and_gather_add")
def _tangent_of_extremum(
    tangent: TensorView, x: TensorView, *, select_prim: Any, **params: Unpack[WindowParameters]
) -> Imported:
    sliding, fill = Sliding.of(**params), _losing_value(select_prim.name, x)
    if sliding.size > MOST_TAPS:
        return TOO_LARGE
    taps = [constant(fill, x.dtype), *sliding.taps(x, fill)]
    tangents = [constant(0, tangent.dtype), *sliding.taps(tangent, 0)]
    in_padding = sliding.taps(constant(False, BOOL, x.shape), True)  # or it would displace a NaN
    return _select_label(select_prim.name, taps, tangents, in_padding)


@imports("select_and_scatter_add")
def _gradient_of_extremum(
    source: TensorView, x: TensorView, *, select_prim: Any, **params: Unpack[WindowParameters]
) -> Imported:
    sliding, fill = Sliding.of(**params), _losing_value(select_prim.name, x)
    if sliding.size > MOST_TAPS:
        return TOO_LARGE
    if source.size == 0:
        return constant(0, source.dtype, x.shape)
    numbers = [constant(number, I32) for number in range(sliding.size)]
    winner = _select_label(select_prim.name, sliding.taps(x, fill), numbers)
    wide, shares = convert(source, widened(source.dtype)), []
    lows = [low for low, _, _ in sliding.padding.widths]
    for number, part in zip(numbers, sliding.slices(sliding.pad(x, fill)), strict=True):
        # The transpose of taking a tap is a pad that puts its elements back.
        axes = zip(part.starts, part.stops, part.strides, x.sizes, lows, strict=True)
        widths: Any = tuple((a - low, n + low - b, step - 1) for a, b, step, n, low in axes)
        share = where(apply("eq", winner, number), wide, 0.0)
        shares.append(view(Pad(widths), share, constant(0, wide.dtype)))
    return convert(combine_all("add", shares), source.dtype)
