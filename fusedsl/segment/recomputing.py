"""Finds the products and arrays of pairs that are never stored, but made again by each reader."""

from collections.abc import Iterable, Mapping, Sequence, Set

from fusedsl.ir.base import Expr
from fusedsl.ir.nodes import ReductionOp, ViewOp
from fusedsl.ir.pairs import Sources, is_in_step
from fusedsl.ir.products import is_recomputed, sides_of
from fusedsl.ir.tensor import TensorView

_LEAST_SPREAD = 5  # features. With fewer, a kernel has code for each, and those share the work.


def with_followers(exprs: Iterable[Expr], needed: Set[TensorView]) -> dict[Expr, set[TensorView]]:
    """Each, with the tensors of its size that are made from it. None of them is `needed`."""
    sources: dict[TensorView, set[Expr]] = {}
    for expr in exprs:
        if is_recomputed(expr):
            sources[expr.output] = {expr}
        elif is_in_step(expr):
            alike = [sources[x] for x in expr.inputs if x in sources and x.size == expr.output.size]
            if alike:
                sources[expr.output] = set().union(*alike)
    followers: dict[Expr, set[TensorView]] = {}
    for tensor, products in sources.items():
        for product in products:
            followers.setdefault(product, set()).add(tensor)
    return {product: own for product, own in followers.items() if own.isdisjoint(needed)}


def made_in_tiles(
    followers: Mapping[Expr, Set[TensorView]], uses: Mapping[TensorView, Sequence[Expr]]
) -> set[TensorView]:
    """The followers, and the masks and biases beside them that are as large as one matrix."""
    found: set[TensorView] = set()
    for product, own in followers.items():
        rows, columns, _ = sides_of(product)
        spread = [e.output for t in own for e in uses[t] if isinstance(e, ViewOp)]
        readers = [e for t in (*own, *spread) for e in uses[t] if isinstance(e, ReductionOp)]
        pending = [*own, *(operand for reader in readers for operand in reader.inputs)]
        while pending:
            tensor = pending.pop()
            if tensor not in found and tensor.size >= rows * columns:
                found.add(tensor)
                expr = tensor.definition
                pending += expr.inputs if expr and is_in_step(expr) else ()
    return found


def reduced_pairs(
    exprs: Sequence[Expr], uses: Mapping[TensorView, Sequence[Expr]], needed: Set[TensorView]
) -> set[TensorView]:
    """Finds the arrays of pairs that go only into reductions, and so need never be whole.

    One that is spread over features for a single reduction is left out. That kernel keeps a row of
    it, which is quicker than making it again for each feature.
    """
    sources, readers = Sources(exprs), dict[TensorView, set[Expr]]()

    def reductions_after(use: Expr) -> set[Expr]:
        if isinstance(use, ReductionOp):
            return {use}
        return readers.get(use.output, set()) if is_in_step(use) else set()

    for tensor in (expr.output for expr in reversed(exprs) if is_in_step(expr)):
        ends = list(map(reductions_after, uses[tensor]))
        if all(ends) and tensor not in needed and sources.are_dwarfed_by(tensor):
            readers[tensor] = set().union(*ends)
    return {t for t, ends in readers.items() if len(ends) > 1 or not _is_spread(t, uses[t])}


def _is_spread(tensor: TensorView, uses: Iterable[Expr]) -> bool:
    return any(x.size >= _LEAST_SPREAD * tensor.size for use in uses for x in use.outputs)
