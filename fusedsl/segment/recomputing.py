"""Products that are never stored: each kernel that reads one makes its tiles again."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import TypeGuard

from fusedsl.ir.base import Expr
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp
from fusedsl.ir.products import is_recomputed, sides_of
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Broadcast, Reshape, Transpose


def with_followers(exprs: Iterable[Expr], needed: Set[TensorView]) -> dict[Expr, set[TensorView]]:
    """Each, with the tensors of its size that are made from it. None of them is `needed`."""
    sources: dict[TensorView, set[Expr]] = {}
    for expr in exprs:
        if is_recomputed(expr):
            sources[expr.output] = {expr}
        elif _stays_in_step(expr):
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
                pending += tensor.definition.inputs if _stays_in_step(tensor.definition) else ()
    return found


def _stays_in_step(expr: Expr | None) -> TypeGuard[Expr]:
    is_view = isinstance(expr, ViewOp) and isinstance(expr.view, Broadcast | Reshape | Transpose)
    return is_view or isinstance(expr, ElementwiseOp)
