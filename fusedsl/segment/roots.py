"""Which tensors get a loop nest of their own. All others are recomputed wherever they are read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial
from types import UnionType
from typing import NamedTuple

from fusedsl import limits
from fusedsl.access.body import Compute
from fusedsl.access.hazards import hazard
from fusedsl.access.inlining import expand
from fusedsl.ir.base import Expr
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.nodes import ElementwiseOp, FullOp, OpaqueOp, OverwriteOp, ReductionOp, ViewOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.pairs import LEAST_GROWTH
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Broadcast, Gather, Reshape, Slice, Transpose, Window
from fusedsl.segment.bounding import within_limits
from fusedsl.segment.cost import OPERATIONS_PER_BYTE, cost_of

# Keeping a tensor costs a write and a read, and may cost a kernel: recomputing gets some slack.
RECOMPUTE_UP_TO = 2.5  # times its own bytes
# A broadcast repeats its operand's arithmetic for every copy, unless a loop happens to hoist it.
REPEAT_UP_TO = 4  # operations
LONGEST_SCALAR = 32  # operations, which take less time to repeat than a kernel to start
STAGE_FROM = 12  # operations, which take longer than a store and a load in cache
WINDOW_FROM = 30  # the same for a window, whose loads straddle lines of the second-level cache
# A cone past these counts as costly, unexamined: its paths could double at each view.
MOST_READS, MOST_STEPS = 256, 1024


Path = int  # a hash of the views that shift an index: nothing is shared across two paths


class Cone(NamedTuple):
    """What recomputing a tensor takes."""

    reads: frozenset[tuple[TensorView, Path]]
    arithmetic: frozenset[tuple[ElementwiseOp, Path]]

    @staticmethod
    def of(expr: Expr, parts: Sequence[Cone]) -> Cone:
        reads = frozenset().union(*(part.reads for part in parts))
        arithmetic = frozenset().union(*(part.arithmetic for part in parts))
        if isinstance(expr, ElementwiseOp):
            return Cone(reads, arithmetic | {(expr, 0)})
        if isinstance(expr, ViewOp) and not isinstance(expr.view, Reshape | Broadcast):
            reads = frozenset((tensor, hash((path, expr.position))) for tensor, path in reads)
            arithmetic = frozenset((op, hash((path, expr.position))) for op, path in arithmetic)
        return Cone(reads, arithmetic)

    def operations(self, size: int) -> float:
        """For each of `size` elements. What is broadcast into them is smaller, and counts less."""
        return sum(
            OPERATIONS[e.operation].cost * min(e.output.size / size, 1) for e, _ in self.arithmetic
        )

    def loads(self, size: int) -> float:
        return sum(min(tensor.size / size, 1) for tensor, _ in self.reads)

    def cost(self, size: int) -> float:
        tensors = {tensor for tensor, _ in self.reads}
        read = sum(min(tensor.size, size) * tensor.dtype.itemsize for tensor in tensors)
        return cost_of(read, int(self.operations(size) * size))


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


def held_tensors(
    fusion: Fusion, can_stage: bool, in_tiles: Set[TensorView], cuts_nests: bool
) -> set[TensorView]:
    """The inputs, what XLA makes or needs, reductions, and what is too costly to recompute.

    `can_stage` says that a kernel can keep windows of a tensor in cache, instead of in memory.
    The tensors `in_tiles` follow from products or pairs that are never stored, and are not held.
    With `cuts_nests`, so many more are held that no nest is past a limit.
    """
    exprs = fusion.exprs()
    held = {*fusion.inputs, *(t for t in needed_by_xla(fusion) if not is_literal(t))}
    own_nest = OpaqueOp | ReductionOp | OverwriteOp
    held.update(t for expr in exprs if isinstance(expr, own_nest) for t in expr.outputs)
    uses = uses_in(exprs)
    held.update(e.output for e in exprs if _is_transposed_for_pairs(e, uses, in_tiles))
    costly = _costly(exprs, uses, held, partial(_worth_keeping, can_stage))
    held |= _with_several_readers(exprs, uses, held, costly - in_tiles)
    if cuts_nests:
        held = within_limits(exprs, held)
    for expr in exprs:
        if isinstance(expr, OverwriteOp) and hazard([expand(expr.output, held)]) is not None:
            array, *others = expr.inputs  # what reads the array is made before it is overwritten
            held.update([x for x in others if x not in held and expand(x, held).reads_of(array)])
    return held


def _is_transposed_for_pairs(
    expr: Expr, uses: dict[TensorView, list[Expr]], in_tiles: Set[TensorView]
) -> bool:
    """Tells whether `expr` lays out features, which each pair would otherwise have to gather."""
    if not (isinstance(expr, ViewOp) and isinstance(expr.view, Transpose)):
        return False
    readers = uses[expr.output]
    if len(readers) < 2 or expr.output in in_tiles or not _are_views(readers, Slice):
        return False
    while readers and _are_views(readers, Slice | Reshape):
        readers = [reader for view in readers for reader in uses[view.output]]
    least = LEAST_GROWTH * expr.output.size
    return any(_are_views([e], Broadcast) and e.output.size >= least for e in readers)


def _are_views(exprs: Iterable[Expr], kind: type | UnionType) -> bool:
    return all(isinstance(expr, ViewOp) and isinstance(expr.view, kind) for expr in exprs)


def worth_staging(fusion: Fusion, held: set[TensorView]) -> set[TensorView]:
    """What costs more to recompute than to keep in cache, beyond `held`."""

    def is_costly(tensor: TensorView, cone: Cone, uses: Sequence[Expr]) -> bool:
        is_shared = len(uses) > 1 and tensor.size > 1
        return is_shared and cone.operations(tensor.size) > STAGE_FROM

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
            parts = [cones.get(x) or Cone(frozenset([(x, 0)]), frozenset()) for x in expr.inputs]
            cone = Cone.of(expr, parts)
            is_too_long = len(cone.reads) > MOST_READS or len(cone.arithmetic) > MOST_STEPS
            if is_too_long or (
                is_costly(expr.output, cone, uses[expr.output])
                and not _is_an_index(expr.output, cone)
            ):
                costly.add(expr.output)
            else:
                cones[expr.output] = cone
        for operand in expr.inputs:
            if uses[operand][-1] is expr:
                cones.pop(operand, None)
    return costly


def _worth_keeping(can_stage: bool, tensor: TensorView, cone: Cone, uses: Sequence[Expr]) -> bool:
    size = tensor.size
    if size <= 1:  # no loop changes it
        return len(cone.arithmetic) > LONGEST_SCALAR and len(uses) > 1
    views = [use for use in uses if isinstance(use, ViewOp)]
    if any(
        isinstance(v.view, Broadcast | Gather | Window) and v.output.size >= 2 * size for v in views
    ):
        return cone.operations(size) > REPEAT_UP_TO
    if len(uses) == 1:
        return False
    # At how many different indices each element is read, as by a stencil.
    times = sum(min(v.output.size / size, 1) for v in views) + (len(views) < len(uses))
    keeping = WINDOW_FROM if can_stage else 2 * tensor.dtype.itemsize * OPERATIONS_PER_BYTE
    if is_worth_a_window(times, cone.operations(size) + cone.loads(size), keeping):
        return True
    return cone.cost(size) > RECOMPUTE_UP_TO * tensor.nbytes


def _is_an_index(tensor: TensorView, cone: Cone) -> bool:
    """Arithmetic on iotas, which inlining turns into addresses and guards."""
    if cone.reads:
        return False
    try:
        body = expand(tensor, (), limits.KERNEL_OPERATIONS)
    except limits.LimitError:
        return False
    return not any(isinstance(node, Compute) for node in body.nodes)


def is_worth_a_window(times: float, work: float, keeping: float = WINDOW_FROM) -> bool:
    """Whether redoing `work` for each of several reads costs more than keeping its result."""
    return (times - 1) * work > times + keeping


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
