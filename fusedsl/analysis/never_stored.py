"""Finds the large arrays that are never stored, since each reader rematerializes them by tiles.

There are two kinds. Both dwarf the arrays that they are computed from.

    scores = q @ k.T; weights = exp(scores - top)      a matmul with a short K, and its followers
    offsets = x[:, None] - y; (offsets**2).sum(-1)     arrays of pairs, and short sums over them

Placement, the choice of residuals, the passes and the segmenter all ask here. A Fusion may be as
imported, or simplified.
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import networkx as nx

from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.fusion import Expr, uses_in
from fusedsl.ir.matmul import is_matmul, is_recomputed, sides_of
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.ir.nodes import ElementwiseOp, FullOp, IotaOp, ReductionOp, ViewOp, is_view
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Broadcast, Copy, DynamicSlice, Gather, Reshape, Slice, Transpose

SMALLEST = 2**16  # elements. A smaller array stays in cache, so storing it costs little.
LEAST_GROWTH = 8  # of an array of pairs, over the largest of its sources
MOST_FEATURES = 128  # terms that are summed for each pair, in all of its nested sums together

Followers = dict[TensorView, set[Expr]]  # each tensor, with the matmuls that it follows from
# The segmenter takes more for pairs than placement does, so that it finds all that was promised.
LEAST_PAIR_GROWTH = LEAST_GROWTH // 2
_LEAST_PAIRS = 2**12  # elements
_LEAST_SPREAD = 5  # features. With fewer, a kernel has code for each, and those share the work.


def is_tilewise(expr: Expr | None) -> bool:
    """Tell whether each element of the result needs just one element of each operand."""
    rearranges = is_view(expr, Broadcast | Copy | Reshape | Transpose)
    return rearranges or isinstance(expr, ElementwiseOp) or terms_of(expr) == 1


def terms_of(expr: Expr | None) -> int | None:
    """Return how many terms a plain reduction has for each result, or None for other nodes."""
    if isinstance(expr, ReductionOp) and isinstance(expr.monoid, BinaryReduction):
        return math.prod(expr.inputs[0].sizes[axis] for axis in expr.axes)
    return None


def matmuls_behind(expr: Expr, followers: Mapping[TensorView, Set[Expr]]) -> set[Expr]:
    """Return the rematerialized matmuls whose tiles give the tiles of `expr`, at the same size."""
    if is_recomputed(expr):
        return {expr}
    operands = expr.inputs if is_tilewise(expr) else ()
    alike = (followers[x] for x in operands if x in followers and x.size == expr.output.size)
    return set().union(*alike)


def find_followers(exprs: Sequence[Expr]) -> Followers:
    """Find the rematerialized matmuls, and the tensors of their size that are made from them."""
    followers: Followers = {}
    for expr in exprs:
        if matmuls := matmuls_behind(expr, followers):
            followers[expr.output] = matmuls
    return followers


class _Origin(NamedTuple):
    """What it takes to make an array again."""

    source: int  # the size of the largest array that is read or broadcast for it
    terms: int = 1  # that are summed for each element
    has_matmul: bool = False


class Pairs:
    """Finds the arrays in which two smaller ones meet, and the large ones that follow from them.

    With `through_matmuls`, a rematerialized matmul is such an array too. What is `stored` is not.
    """

    def __init__(
        self,
        exprs: Sequence[Expr],
        through_matmuls: bool = True,
        stored: Container[TensorView] = (),
    ) -> None:
        self.arrays = set[TensorView]()
        self._origins: dict[TensorView, _Origin] = {}
        for expr in exprs:
            if expr.outputs and expr.output not in stored:
                self._visit(expr, through_matmuls and is_recomputed(expr))

    def source_size(self, tensor: TensorView) -> int:
        """Return the size of the largest array from which `tensor` can be made again."""
        return self._origins.get(tensor, _Origin(tensor.size)).source

    def _visit(self, expr: Expr, is_tiled: bool) -> None:
        result, terms = expr.output, terms_of(expr) or 1
        parts = [self._origin_of(operand, result.size) for operand in expr.inputs]
        origin = _Origin(
            max((part.source for part in parts), default=0),
            max((part.terms for part in parts), default=1) * terms,
            is_tiled or any(part.has_matmul for part in parts),
        )
        is_large = result.size >= max(LEAST_GROWTH * origin.source, SMALLEST)
        if terms > 1:
            is_short = is_short_sum(expr) and origin.terms <= MOST_FEATURES
            is_made_again = is_large and is_short and not origin.has_matmul
        else:
            is_made_again = is_tiled or is_tilewise(expr) or isinstance(expr, FullOp | IotaOp)
        if not is_made_again:
            return
        self._origins[result] = origin
        # A mask that is made from indices alone joins no data.
        joins = result.dtype in FLOATS and sum(part.source > 1 for part in parts) > 1
        if is_large and (joins or not self.arrays.isdisjoint(expr.inputs)):
            self.arrays.add(result)

    def _origin_of(self, operand: TensorView, size: int) -> _Origin:
        """Count an array that is broadcast whole, since another fusion may get it as an input."""
        own = _Origin(operand.size)
        found = self._origins.get(operand, own)
        is_broadcast = operand.size < size and operand not in self.arrays and found.source > 1
        return own if is_broadcast else found


def is_short_sum(expr: Expr) -> bool:
    """Tell whether `expr` reduces a few floats for each of very many results."""
    is_short = 1 < (terms_of(expr) or 0) <= MOST_FEATURES
    return is_short and expr.output.dtype in FLOATS and expr.output.size >= SMALLEST


def find_chains(
    exprs: Sequence[Expr], arrays: Set[TensorView], results: Container[TensorView]
) -> Iterator[set[TensorView]]:
    """Yield each set of `arrays` that meet, if it is large and only smaller things come of it."""
    if not arrays:
        return
    uses, ends = uses_in(exprs), dict[Expr, float]()  # the largest thing stored after each
    graph: nx.Graph = nx.Graph()

    def largest_end(tensor: TensorView) -> float:
        largest = max((ends[use] for use in uses[tensor]), default=0)
        return math.inf if tensor in results else largest

    for expr in reversed(exprs):
        graph.add_edges_from((expr, x) for x in (*expr.inputs, *expr.outputs) if x in arrays)
        # A matmul's operand is broadcast to M x N x K, beside which any result would be small.
        is_operand = isinstance(expr, ViewOp) and any(map(is_matmul, uses[expr.output]))
        if not (is_operand or arrays.isdisjoint(expr.outputs)):
            ends[expr] = 0
        elif is_tilewise(expr):
            ends[expr] = largest_end(expr.output)
        else:
            is_consumer = isinstance(expr, ReductionOp) or _picks_from_rows(expr, arrays)
            ends[expr] = expr.output.size if is_consumer else math.inf
    for nodes in nx.connected_components(graph):
        chain = set(arrays & nodes)
        if max(x.size for x in chain) >= SMALLEST and all(largest_end(x) < x.size for x in chain):
            yield chain


def _picks_from_rows(expr: Expr, arrays: Set[TensorView]) -> bool:
    """Tell whether `expr` takes one element a row, which `gather_to_reduce` makes a reduction."""
    if not is_view(expr, DynamicSlice | Gather | Slice):
        return False
    x, *indices = expr.inputs
    is_one_a_row = any(row > 1 and expr.output.size * row == x.size for row in x.sizes)
    return is_one_a_row and arrays.isdisjoint(indices)


def rematerialized_matmuls(
    exprs: Sequence[Expr], needed: Set[TensorView]
) -> dict[Expr, set[TensorView]]:
    """Return each matmul with its followers, unless one of those is `needed` in memory."""
    followers: dict[Expr, set[TensorView]] = {}
    for tensor, matmuls in find_followers(exprs).items():
        for matmul in matmuls:
            followers.setdefault(matmul, set()).add(tensor)
    return {matmul: own for matmul, own in followers.items() if own.isdisjoint(needed)}


def made_in_tiles(
    followers: Mapping[Expr, Set[TensorView]], uses: Mapping[TensorView, Sequence[Expr]]
) -> set[TensorView]:
    """Return the followers, and the masks and biases beside them as large as one matrix."""
    found: set[TensorView] = set()
    for matmul, own in followers.items():
        rows, columns, _ = sides_of(matmul)
        spread = [e.output for t in own for e in uses[t] if isinstance(e, ViewOp)]
        readers = [e for t in (*own, *spread) for e in uses[t] if isinstance(e, ReductionOp)]
        pending = [*own, *(operand for reader in readers for operand in reader.inputs)]
        while pending:
            tensor = pending.pop()
            if tensor not in found and tensor.size >= rows * columns:
                found.add(tensor)
                expr = tensor.definition
                pending += expr.inputs if expr and is_tilewise(expr) else ()
    return found


def reduced_pairs(
    exprs: Sequence[Expr], uses: Mapping[TensorView, Sequence[Expr]], needed: Set[TensorView]
) -> set[TensorView]:
    """Find the arrays of pairs that go only into reductions, and so need never be whole.

    One that is spread over features for a single reduction is left out. That kernel keeps a row of
    it, which is quicker than making it again for each feature.
    """
    pairs, readers = Pairs(exprs), dict[TensorView, set[Expr]]()

    def reductions_after(use: Expr) -> set[Expr]:
        if isinstance(use, ReductionOp):
            return {use}
        return readers.get(use.output, set()) if is_tilewise(use) else set()

    for tensor in (expr.output for expr in reversed(exprs) if is_tilewise(expr)):
        ends = list(map(reductions_after, uses[tensor]))
        least = max(LEAST_PAIR_GROWTH * pairs.source_size(tensor), _LEAST_PAIRS)
        if all(ends) and tensor not in needed and tensor.size >= least:
            readers[tensor] = set().union(*ends)
    return {t for t, ends in readers.items() if len(ends) > 1 or not _is_spread(t, uses[t])}


def _is_spread(tensor: TensorView, uses: Iterable[Expr]) -> bool:
    return any(x.size >= _LEAST_SPREAD * tensor.size for use in uses for x in use.outputs)
