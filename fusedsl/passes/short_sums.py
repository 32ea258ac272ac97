"""Writes out a short reduction for each pair of points, such as a distance, term by term.

    ((x[:, None] - y) ** 2).sum(-1)   ->   (x[:, None, 0] - y[:, 0]) ** 2 + (x[:, None, 1] - ...

The result is elementwise, so each kernel that needs it can make it again, with the same bits, and
no array of pairs is stored. `sums_to_unroll` chooses the reductions as they are imported.
"""

from collections.abc import Container, Iterable, Iterator, Sequence, Set
from functools import partial

import numpy as np

from fusedsl.analysis import never_stored
from fusedsl.analysis.never_stored import MOST_FEATURES, find_chains, find_followers
from fusedsl.frontend.equations import REDUCTIONS
from fusedsl.frontend.importer import ImportedJaxpr
from fusedsl.ir.dtypes import FLOATS, widened
from fusedsl.ir.fusion import postorder
from fusedsl.ir.monoids import Unrolled, fold_in_halves
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp
from fusedsl.ir.tensor import TensorView, redefine, unbroadcast
from fusedsl.ops.elementwise import apply, convert
from fusedsl.ops.views import broadcast_in_dim, reshape, slice_along, transpose
from fusedsl.passes.mutator import Mutator
from fusedsl_primitives import is_repeated_by_choice

_MOST_INTERLEAVED = 4  # features, which a vector can pick out of a few whole loads


def find_pairs(
    imported: ImportedJaxpr, through_matmuls: bool = True, stored: Iterable[TensorView] = ()
) -> set[TensorView]:
    """Find the arrays of pairs in a jaxpr.

    The sum of a `dot_general` is none. It is never unrolled, so a repeat could have other bits.
    """
    sums = _short_sums(imported, {"dot_general"}).values()
    return never_stored.Pairs(imported.all_exprs, through_matmuls, {*stored, *sums}).arrays


def chains_in(imported: ImportedJaxpr, pairs: Set[TensorView]) -> list[set[TensorView]]:
    """Find the chains that are never stored, of matmuls' followers and of these `pairs`."""
    exprs, results = imported.all_exprs, set(imported.fusion.outputs)
    return list(find_chains(exprs, find_followers(exprs).keys() | pairs, results))


def sums_to_unroll(imported: ImportedJaxpr) -> set[int]:
    """Find the reductions over the features of pairs, by the positions of their equations.

    What reads a sum has no say, because a custom rule or a checkpoint may make it again in another
    fusion, for other readers, and compare the two.
    """
    if not (short := _short_sums(imported, REDUCTIONS)):
        return set()
    # Whoever gets the terms as a result sums them in a loop.
    terms = set(imported.fusion.outputs) - set(short.values())
    pairs, eqns = find_pairs(imported, through_matmuls=False, stored=terms), imported.jaxpr.eqns
    return {n for n, total in short.items() if total in pairs or is_repeated_by_choice(eqns[n])}


def _short_sums(imported: ImportedJaxpr, primitives: Container[str]) -> dict[int, TensorView]:
    """Return the short sums that these primitives became, by the positions of their equations."""
    places = (n for n, eqn in enumerate(imported.jaxpr.eqns) if eqn.primitive.name in primitives)
    return {
        n: expr.output
        for n in places
        for expr in imported.exprs[n]
        if never_stored.is_short_sum(expr)
    }


class UnrollShortSums(Mutator):
    """Takes a simplified Fusion, and leaves one that has to be simplified again."""

    def visit_ReductionOp(self, expr: ReductionOp) -> TensorView | None:
        # A saved Fusion may have marked any reduction, however long.
        is_short = 1 < (never_stored.terms_of(expr) or 0) <= MOST_FEATURES
        if not (isinstance(expr.monoid, Unrolled) and is_short and expr.output.dtype in FLOATS):
            return None
        operation, dtype = expr.monoid.operation, expr.output.dtype
        terms = [convert(term, widened(dtype)) for term in _terms(expr.inputs[0], expr.axes)]
        total = fold_in_halves(partial(apply, operation), terms)
        # A sum starts from 0.0, so it is never -0.0.
        return convert(total + 0.0 if operation == "add" else total, dtype)


def _terms(x: TensorView, axes: Sequence[int]) -> Iterator[TensorView]:
    """Yield the slices of `x` along `axes`, each computed from slices of what `x` is made from."""
    behind = sorted(postorder([x], _elementwise_operands), key=lambda tensor: tensor.position)
    steps = [t.definition for t in behind if isinstance(t.definition, ElementwiseOp)]
    slices = {leaf: _slices(leaf, axes) for leaf in behind if not _elementwise_operands(leaf)}
    for point in np.ndindex(*(x.sizes[axis] for axis in axes)):
        values = {leaf: own[point] for leaf, own in slices.items()}
        for step in steps:
            [values[step.output]] = redefine(step, [values[operand] for operand in step.inputs])
        yield values[x]


def _elementwise_operands(x: TensorView) -> Sequence[TensorView]:
    return x.definition.inputs if isinstance(x.definition, ElementwiseOp) else ()


def _slices(x: TensorView, axes: Sequence[int]) -> dict[tuple[int, ...], TensorView]:
    """Return `x` at each point of `axes`. A broadcast is sliced before it is repeated."""
    core, own = unbroadcast(x)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = tuple(x.sizes[axis] for axis in kept)
    places = [kept.index(axis) for axis in own if axis in kept]
    sliced = [own.index(axis) for axis in axes if axis in own]
    parts = {at: broadcast_in_dim(part, shape, places) for at, part in _parts(core, sliced)}
    return {
        point: parts[tuple(at for at, axis in zip(point, axes, strict=True) if axis in own)]
        for point in np.ndindex(*(x.sizes[axis] for axis in axes))
    }


def _parts(x: TensorView, axes: Sequence[int]) -> Iterator[tuple[tuple[int, ...], TensorView]]:
    """Yield each point of `axes`, and `x` at that point."""
    extents, kept = [x.sizes[a] for a in axes], [a for a in range(x.ndim) if a not in axes]
    shape = [x.sizes[axis] for axis in kept]
    if np.prod(extents) > _MOST_INTERLEAVED:  # Each part then lies in one piece.
        x, axes = transpose(x, [*axes, *kept]), range(len(axes))
    for point in np.ndindex(*extents):
        part = x
        for axis, at in zip(axes, point, strict=True):
            part = slice_along(part, axis, at, at + 1)
        yield point, reshape(part, shape)
