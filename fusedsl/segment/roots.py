"""Which tensors get a loop nest of their own. All others are recomputed wherever they are read."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fusedsl.ir.base import Expr
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.nodes import ElementwiseOp, FullOp, OpaqueOp, ReductionOp, ViewOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Broadcast, Reshape
from fusedsl.segment.cost import cost_of

# Keeping a tensor costs a write and a read, and may cost a kernel: recomputing gets some slack.
RECOMPUTE_UP_TO = 2.5  # times its own bytes
# A broadcast repeats its operand's arithmetic for every copy, unless a loop happens to hoist it.
REPEAT_UP_TO = 4  # operations
STAGE_FROM = 12  # operations, which take longer than a store and a load in cache


class Cone(NamedTuple):
    """What recomputing a tensor takes."""

    reads: frozenset[TensorView]
    arithmetic: frozenset[ElementwiseOp]

    def operations(self, size: int) -> int:
        """For `size` elements. What is broadcast into them is smaller, and counts for less."""
        return sum(OPERATIONS[e.operation].cost * min(e.output.size, size) for e in self.arithmetic)

    def cost(self, size: int) -> float:
        read = sum(min(tensor.size, size) * tensor.dtype.itemsize for tensor in self.reads)
        return cost_of(read, self.operations(size))


def stored_as(tensor: TensorView) -> TensorView:
    """The earliest tensor that has the same bytes in the same order."""
    while (
        isinstance(expr := tensor.definition, ViewOp)
        and isinstance(expr.view, Reshape | Broadcast)
        and expr.inputs[0].size == tensor.size
    ):
        tensor = expr.inputs[0]
    return tensor


def is_literal(tensor: TensorView) -> bool:
    """A constant so small that XLA holds it in the program."""
    return isinstance(tensor.definition, FullOp) and tensor.size <= 1


def needed_by_xla(fusion: Fusion) -> set[TensorView]:
    operands = [x for expr in fusion.exprs() if isinstance(expr, OpaqueOp) for x in expr.inputs]
    return {stored_as(tensor) for tensor in [*fusion.outputs, *operands]}


def held_tensors(fusion: Fusion) -> set[TensorView]:
    """The inputs, what XLA makes or needs, reductions, and what is too costly to recompute."""
    exprs = fusion.exprs()
    held = {*fusion.inputs, *(t for t in needed_by_xla(fusion) if not is_literal(t))}
    held.update(t for e in exprs if isinstance(e, OpaqueOp | ReductionOp) for t in e.outputs)
    uses = uses_in(exprs)
    return held | _with_several_readers(
        exprs, uses, held, _costly(exprs, uses, held, _worth_keeping)
    )


def worth_staging(fusion: Fusion, held: set[TensorView]) -> set[TensorView]:
    """What costs more to recompute than to keep in cache, beyond `held`."""

    def is_costly(tensor: TensorView, cone: Cone, uses: Sequence[Expr]) -> bool:
        is_shared = len(uses) > 1 and tensor.size > 1
        return is_shared and cone.operations(tensor.size) > STAGE_FROM * tensor.size

    exprs = fusion.exprs()
    uses = uses_in(exprs)
    return _with_several_readers(exprs, uses, held, _costly(exprs, uses, held, is_costly))


def uses_in(exprs: Iterable[Expr]) -> dict[TensorView, list[Expr]]:
    uses = defaultdict(list)
    for expr in exprs:
        for operand in dict.fromkeys(expr.inputs):
            uses[operand].append(expr)
    return uses


def _costly(
    exprs: Sequence[Expr],
    uses: dict[TensorView, list[Expr]],
    held: set[TensorView],
    is_costly: Callable[[TensorView, Cone, Sequence[Expr]], bool],
) -> set[TensorView]:
    cones: dict[TensorView, Cone] = {}  # of the tensors that are recomputed
    costly = set()
    for expr in exprs:
        if held.isdisjoint(expr.outputs) and expr.outputs:
            parts = [cones.get(x) or Cone(frozenset([x]), frozenset()) for x in expr.inputs]
            own = [expr] if isinstance(expr, ElementwiseOp) else []
            cone = Cone(
                frozenset().union(*(part.reads for part in parts)),
                frozenset(own).union(*(part.arithmetic for part in parts)),
            )
            if is_costly(expr.output, cone, uses[expr.output]):
                costly.add(expr.output)
            else:
                cones[expr.output] = cone
    return costly


def _worth_keeping(tensor: TensorView, cone: Cone, uses: Sequence[Expr]) -> bool:
    if tensor.size <= 1:  # no loop changes it
        return len(cone.arithmetic) > 32 and len(uses) > 1
    if any(isinstance(use, ViewOp) and use.output.size >= 2 * tensor.size for use in uses):
        return cone.operations(tensor.size) > REPEAT_UP_TO * tensor.size
    return len(uses) > 1 and cone.cost(tensor.size) > RECOMPUTE_UP_TO * tensor.nbytes


def _with_several_readers(
    exprs: Sequence[Expr],
    uses: dict[TensorView, list[Expr]],
    held: set[TensorView],
    costly: set[TensorView],
) -> set[TensorView]:
    """Drop from `costly` what only one nest reads, at one index: it is computed once anyway."""
    kept: set[TensorView] = set()
    reader: dict[Expr, Expr | None] = {}  # the one nest or view that all paths lead to
    for expr in reversed(exprs):
        readers = {reader[use] for tensor in expr.outputs for use in uses[tensor]}
        only = readers.pop() if len(readers) == 1 else None
        if not costly.isdisjoint(expr.outputs) and (only is None or isinstance(only, ViewOp)):
            kept.add(expr.output)
        ends_paths = (
            not isinstance(expr, ElementwiseOp) or expr.output in held or expr.output in kept
        )
        reader[expr] = expr if ends_paths else only
    return kept
