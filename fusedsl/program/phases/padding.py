"""Pads the rows of a stencil's grids to whole vectors, for as long as a loop works on them.

    for step: u = f(u)      ->      v = pad(u); for step: v = pad(f(v[:, :190])); u = v[:, :190]

Every row then starts at a cache line, and no store straddles two. That saves a fifth of the time
of a stencil that runs from the second-level cache.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import cast

from fusedsl.ir.control_flow import LoopOp, RegionOp, WhileOp
from fusedsl.ir.edit.cloner import Cloner, rewrite
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard, TensorType, located_at
from fusedsl.ir.nodes import is_view
from fusedsl.ir.tensor import TensorView, add_input, define, redefine
from fusedsl.ir.views import Pad, Slice
from fusedsl.loops.plan import trips_of
from fusedsl.machine.facts import Target
from fusedsl.ops.creation import constant
from fusedsl.ops.views import slice_along, view
from fusedsl.passes.in_place import is_small_update

_FEWEST_STEPS = 32  # to pad and to cut each cost about as much as a step
_MOST_GROWTH = 1 / 8


def with_padded_rows(fusion: Fusion, target: Target) -> Fusion:
    """Rewrite a Fusion's one region, if it is a loop that is expected to gain."""
    [loop] = fusion.exprs()
    if not isinstance(loop, LoopOp) or not (types := _types_to_pad(loop, target)):
        return fusion
    rows = _Rows(types, target)

    def rule(_: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        end, count = loop.carried.stop, loop.num_carries
        padded = [*map(rows.pad, operands[:end]), *operands[end:]]
        results = define(loop.with_bodies([_padded_body(loop, rows)], padded))
        return [*map(_cut, results[:count], loop.outputs), *results[count:]]

    return rewrite(fusion, rule)


def _types_to_pad(loop: LoopOp, target: Target) -> set[TensorType]:
    """Choose among the types of the carries. Without a stencil, rows are run over as one."""
    exprs, next_carries = loop.body.exprs(), set(loop.next_carries)
    is_cached = sum(x.nbytes for x in loop.body.inputs) <= target.processors * target.fast_memory
    has_regions = any(isinstance(expr, RegionOp) for expr in exprs)
    if trips_of(loop) < _FEWEST_STEPS or has_regions or not is_cached:
        return set()
    grids = {x.type for x in next_carries if _has_ragged_rows(x, target)}
    moves = (x for x in exprs if is_view(x, Slice | Pad) and 2 * x.output.size > x.inputs[0].size)
    shifted = {move.inputs[0].type for move in moves}
    in_place = {x.type for x in next_carries if x.definition and is_small_update(x.definition)}
    return (grids & shifted) - in_place


def _has_ragged_rows(tensor: TensorView, target: Target) -> bool:
    is_large = tensor.ndim > 1 and tensor.nbytes >= target.program_bytes
    return is_large and 0 < _missing(tensor.type, target) <= _MOST_GROWTH * tensor.sizes[-1]


def _missing(type_: TensorType, target: Target) -> int:
    return -cast(int, type_.shape[-1]) % target.lanes


def _cut(padded: TensorView, like: TensorView) -> TensorView:
    if padded.shape == like.shape:
        return padded
    return slice_along(padded, like.ndim - 1, 0, like.sizes[-1])


@dataclass(frozen=True)
class _Rows:
    types: Set[TensorType]
    target: Target

    def widths(self, type_: TensorType) -> Pad:
        others = [(0, 0, 0)] * (len(type_.shape) - 1)
        return Pad((*others, (0, _missing(type_, self.target), 0)))

    def pad(self, x: TensorView) -> TensorView:
        return view(self.widths(x.type), x, constant(0, x.dtype)) if x.type in self.types else x

    def type_of(self, x: TensorView) -> TensorType:
        shape = self.widths(x.type).result_shape([x.shape]) if x.type in self.types else x.shape
        return TensorType(shape, x.dtype)


def _padded_body(loop: LoopOp, rows: _Rows) -> Fusion:
    """Return the body on padded grids. What reads a next carry reads its padded form."""
    body, next_carries = loop.body, set(loop.next_carries)
    padded: dict[TensorView, TensorView] = {}

    def rule(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        pairs = list(zip(expr.outputs, redefine(expr, operands), strict=True))
        padded.update({old: rows.pad(new) for old, new in pairs if old in next_carries})
        return [_cut(padded.get(old, new), old) for old, new in pairs]

    cloner = Cloner(body.name, [], rule)
    with FusionGuard(cloner.fusion), located_at(loop.location):
        for number, x in enumerate(body.inputs):
            type_ = rows.type_of(x) if number < loop.carried.stop else x.type
            given = add_input(cloner.fusion, type_)
            cloner.moved[x] = _cut(given, x)
            if x in next_carries:
                padded[x] = given if number < loop.carried.stop else rows.pad(given)
    outputs, first = cloner.clones_of(body.outputs), int(isinstance(loop, WhileOp))
    outputs[first : first + loop.num_carries] = [padded[x] for x in loop.next_carries]
    cloner.fusion.outputs = outputs
    return cloner.fusion
