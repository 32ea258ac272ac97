"""Products that are never stored: each kernel that reads one makes its tiles again."""

from collections.abc import Iterable, Set

from fusedsl.ir.base import Expr
from fusedsl.ir.nodes import ElementwiseOp, ViewOp
from fusedsl.ir.products import is_recomputed
from fusedsl.ir.tensor import TensorView


def with_followers(exprs: Iterable[Expr], needed: Set[TensorView]) -> dict[Expr, set[TensorView]]:
    """Each, with the tensors of its size that are made from it. None of them is `needed`."""
    sources: dict[TensorView, set[Expr]] = {}
    for expr in exprs:
        if is_recomputed(expr):
            sources[expr.output] = {expr}
        elif isinstance(expr, ElementwiseOp | ViewOp):
            alike = [sources[x] for x in expr.inputs if x in sources and x.size == expr.output.size]
            if alike:
                sources[expr.output] = set().union(*alike)
    followers: dict[Expr, set[TensorView]] = {}
    for tensor, products in sources.items():
        for product in products:
            followers.setdefault(product, set()).add(tensor)
    return {product: own for product, own in followers.items() if own.isdisjoint(needed)}
