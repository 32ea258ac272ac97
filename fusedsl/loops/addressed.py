"""Finds the tensors of a loop's kernel that registers cannot hold, since they have no addresses.

    y = x * 2; y[i]             y, which data indexes
    scan(f, 0, scan(g, 0, x))   the stack between the two loops

It is asked before lowering, so it errs on the side of too many.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from fusedsl.ir.control_flow import LoopOp, RegionOp, nested_exprs
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.nodes import ReductionOp, is_view
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import DynamicSlice, Gather, Update
from fusedsl.loops.independence import is_free, passed_in


def find_addressed(fusion: Fusion, is_long: Callable[[TensorView], bool]) -> set[TensorView]:
    """Return one tensor for each private array that a loop's variable or data may index.

    `is_long` tells whether a nest over a program's part of a tensor has loops.
    """
    exprs = list(nested_exprs(fusion.exprs()))
    regions = [expr for expr in exprs if isinstance(expr, RegionOp)]
    outside = {inner: outer for region in regions for outer, inner in passed_in(region)}
    outside |= {inner: outer for region in regions for outer, inner in _carries_of(region)}
    readers = Counter(x for expr in exprs for x in set(expr.inputs))
    readers.update(x for region in regions for body in region.bodies for x in body.outputs)
    pending, seen = [x for expr in exprs for x in _indexed_by(expr, is_long)], set[TensorView]()
    while pending:
        if (tensor := pending.pop()) in seen:
            continue
        seen.add(tensor)
        if tensor in outside:
            pending.append(outside[tensor])
        elif (expr := tensor.definition) and _may_be_inlined(expr, readers[tensor]):
            pending += expr.inputs
    made = (x for x in seen if x.definition and not is_free(x.definition))
    return {x for x in made if readers[x] or not _is_stack(x)}


def _indexed_by(expr: Expr, is_long: Callable[[TensorView], bool]) -> Iterator[TensorView]:
    """Yield the operands and results that `expr` may reach at offsets which are not constant."""
    tensors = (*expr.inputs, *expr.outputs)
    if isinstance(expr, LoopOp):
        yield from (*expr.inputs[expr.carried.stop :], *expr.outputs[expr.num_carries :])
    if isinstance(expr, RegionOp):
        results = (x for body in expr.bodies for x in body.outputs)
        yield from filter(is_long, (*tensors, *results))
    elif is_free(expr):
        return
    elif any(map(is_long, tensors)):
        yield from tensors
    elif is_view(expr, DynamicSlice | Gather | Update):
        yield from (*expr.inputs[:2], expr.output)


def _may_be_inlined(expr: Expr, readers: int) -> bool:
    return is_free(expr) or (readers == 1 and not isinstance(expr, RegionOp | ReductionOp))


def _carries_of(region: RegionOp) -> Iterator[tuple[TensorView, TensorView]]:
    """Pair each last carry with what stands for it in the body, since they have one array."""
    if isinstance(region, LoopOp):
        yield from zip(region.outputs, region.body.inputs[region.carried], strict=False)


def _is_stack(tensor: TensorView) -> bool:
    loop = tensor.definition
    return isinstance(loop, LoopOp) and tensor in set(loop.outputs[loop.num_carries :])
