"""Chooses the tensors to materialize, each in a loop nest. All others are inlined in their readers.

a = x + 1; b = exp(x); f(a, b), g(a, b)      `a` is computed twice, and `b` is materialized
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence, Set
from functools import partial, reduce
from typing import NamedTuple

from fusedsl.analysis.body import Compute
from fusedsl.analysis.inlining import TangledIndexError, inline_producers, own_length
from fusedsl.analysis.legality import hazard
from fusedsl.analysis.never_stored import LEAST_PAIR_GROWTH
from fusedsl.ir.fusion import Expr, Fusion, uses_in
from fusedsl.ir.nodes import (
    ElementwiseOp,
    FullOp,
    OpaqueOp,
    OverwriteOp,
    ReductionOp,
    ViewOp,
    is_view,
)
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView, stored_as
from fusedsl.ir.views import Broadcast, Gather, Pad, Reshape, Slice, Transpose, Window
from fusedsl.machine import cost
from fusedsl.machine.cost import Work
from fusedsl.machine.facts import Target
from fusedsl.support import limits

# A cone past these counts as costly, unexamined: its paths could double at each view.
MOST_READS, MOST_STEPS = 256, 1024


Path = int  # a hash of the views that shift an index: nothing is shared across two paths


class Cone(NamedTuple):
    """All that recomputing a tensor reads and computes."""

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
        """Count them for each of `size` elements. What is broadcast into those counts less."""
        steps = (expr for expr, _ in self.arithmetic)
        return sum(OPERATIONS[x.operation].cost * min(x.output.size / size, 1) for x in steps)

    def loads(self, size: int) -> float:
        return sum(min(tensor.size / size, 1) for tensor, _ in self.reads)

    def work(self, size: int) -> Work:
        tensors = {tensor for tensor, _ in self.reads}
        read = sum(min(tensor.size, size) * tensor.dtype.itemsize for tensor in tensors)
        return Work(read, self.operations(size) * size)


def is_literal(tensor: TensorView) -> bool:
    """Tell whether `tensor` is a constant so small that XLA holds it in the program."""
    return isinstance(tensor.definition, FullOp) and tensor.size <= 1


def needed_by_xla(fusion: Fusion) -> set[TensorView]:
    operands = [x for expr in fusion.exprs() if isinstance(expr, OpaqueOp) for x in expr.inputs]
    return {stored_as(tensor) for tensor in [*fusion.outputs, *operands]}


def choose_materialized(
    fusion: Fusion, target: Target, in_tiles: Set[TensorView], cuts_nests: bool
) -> set[TensorView]:
    """Choose the inputs, what XLA makes or needs, reductions, and what is costly to recompute.

    The tensors `in_tiles` follow from matmuls or pairs that are never stored, and are left out.
    With `cuts_nests`, so many more are chosen that no nest is past a limit.
    """
    exprs = fusion.exprs()
    chosen = {*fusion.inputs, *(t for t in needed_by_xla(fusion) if not is_literal(t))}
    own_nest = OpaqueOp | ReductionOp | OverwriteOp
    chosen.update(t for expr in exprs if isinstance(expr, own_nest) for t in expr.outputs)
    uses = uses_in(exprs)
    chosen.update(e.output for e in exprs if _is_transposed_for_pairs(e, uses, in_tiles))
    costly = _find_costly(exprs, uses, chosen, partial(_worth_keeping, target, uses))
    chosen |= _with_several_readers(exprs, uses, chosen, costly - in_tiles)
    if cuts_nests:
        chosen = within_limits(exprs, chosen)
    for update in (expr for expr in exprs if isinstance(expr, OverwriteOp)):
        if hazard([inline_producers(update.output, chosen)]) is not None:
            array, *others = update.inputs  # what reads the array is made before it is overwritten
            inlined = [x for x in others if x not in chosen]
            chosen |= {x for x in inlined if inline_producers(x, chosen).reads_of(array)}
    return chosen


def _is_transposed_for_pairs(
    expr: Expr, uses: dict[TensorView, list[Expr]], in_tiles: Set[TensorView]
) -> bool:
    """Tell whether `expr` lays out features, which each pair would otherwise have to gather."""
    if not is_view(expr, Transpose):
        return False
    readers = uses[expr.output]
    if len(readers) < 2 or expr.output in in_tiles or not all(is_view(e, Slice) for e in readers):
        return False
    while readers and all(is_view(e, Slice | Reshape) for e in readers):
        readers = [reader for view in readers for reader in uses[view.output]]
    least = LEAST_PAIR_GROWTH * expr.output.size
    return any(is_view(e, Broadcast) and e.output.size >= least for e in readers)


def worth_staging(fusion: Fusion, chosen: set[TensorView]) -> set[TensorView]:
    """Find what else costs more to recompute than to keep in cache."""

    def is_costly(tensor: TensorView, cone: Cone, uses: Sequence[Expr]) -> bool:
        is_shared = len(uses) > 1 and tensor.size > 1
        return is_shared and cone.operations(tensor.size) > cost.STAGING_OPERATIONS

    exprs = fusion.exprs()
    uses = uses_in(exprs)
    return _with_several_readers(exprs, uses, chosen, _find_costly(exprs, uses, chosen, is_costly))


def _find_costly(
    exprs: Sequence[Expr],
    uses: dict[TensorView, list[Expr]],
    chosen: set[TensorView],
    is_costly: Callable[[TensorView, Cone, Sequence[Expr]], bool],
) -> set[TensorView]:
    cones: dict[TensorView, Cone] = {}  # of the tensors that are recomputed
    costly = set()
    for expr in exprs:
        if chosen.isdisjoint(expr.outputs) and expr.outputs:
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


def _worth_keeping(
    target: Target,
    all_uses: dict[TensorView, list[Expr]],
    tensor: TensorView,
    cone: Cone,
    uses: Sequence[Expr],
) -> bool:
    size = tensor.size
    if size <= 1:  # no loop changes it
        return len(cone.arithmetic) > cost.SCALAR_OPERATIONS and len(uses) > 1
    views = [use for use in uses if isinstance(use, ViewOp)]
    repeating = (v for v in views if is_view(v, Broadcast | Gather | Window))
    if any(v.output.size >= 2 * size for v in repeating):
        return cone.operations(size) > cost.CHEAP_OPERATIONS
    if len(uses) == 1:
        return False
    times = _times_read(tensor, all_uses)
    work = cone.operations(size) + cone.loads(size)
    in_memory = 2 * tensor.dtype.itemsize * cost.operations_per_byte(target)
    if is_worth_a_window(times, work, cost.WINDOW_OPERATIONS if target.has_scratch else in_memory):
        return True
    return cost.is_cheaper_to_keep(tensor.nbytes, cone.work(size), target)


def _times_read(tensor: TensorView, uses: dict[TensorView, list[Expr]]) -> float:
    """Count the different indices at which each element is read, as by a stencil.

    The readers of a padded copy count too. One window can then serve them and the others.
    """
    views = [use for use in uses[tensor] if isinstance(use, ViewOp)]
    shares = (
        max(_times_read(view.output, uses), 1)
        if isinstance(view.view, Pad)
        else min(view.output.size / tensor.size, 1)
        for view in views
    )
    return sum(shares) + (len(views) < len(uses[tensor]))


def _is_an_index(tensor: TensorView, cone: Cone) -> bool:
    """Tell whether `tensor` is arithmetic on iotas, which becomes addresses and guards."""
    if cone.reads:
        return False
    try:
        body = inline_producers(tensor, (), limits.KERNEL_OPERATIONS)
    except limits.LimitError:
        return False
    return not any(isinstance(node, Compute) for node in body.nodes)


def is_worth_a_window(times: float, work: float, keeping: float = cost.WINDOW_OPERATIONS) -> bool:
    """Tell whether redoing `work` for each of several reads costs more than keeping its result."""
    return (times - 1) * work > times + keeping


def _with_several_readers(
    exprs: Sequence[Expr],
    uses: dict[TensorView, list[Expr]],
    chosen: set[TensorView],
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
        is_inlined = expr.outputs and expr.output not in chosen and expr.output not in kept
        reader[expr] = only if isinstance(expr, ElementwiseOp) and is_inlined else expr
    return kept


def within_limits(exprs: Sequence[Expr], held: Set[TensorView]) -> set[TensorView]:
    """Return `held`, and enough other tensors that no nest is past a limit."""
    bounded = {*held, *_cuts_for_length(exprs, held)}
    for expr in reversed(exprs):
        if not isinstance(expr, OpaqueOp) and expr.output in bounded:
            while (tangled := _tangled(expr.output, bounded)) is not None:
                bounded.add(tangled)
    return bounded


def _cuts_for_length(exprs: Sequence[Expr], held: Set[TensorView]) -> set[TensorView]:
    """Choose cuts by an upper bound, in which no two paths through a view meet at one index."""
    lengths: dict[TensorView, dict[Expr, int]] = {}  # of what recomputing a tensor takes
    last_use = {operand: expr for expr in exprs for operand in expr.inputs}
    cuts = set()
    for expr in exprs:
        if isinstance(expr, OpaqueOp):
            continue
        length = _length_of(expr, lengths)
        if sum(length.values()) > limits.KERNEL_OPERATIONS:
            room = limits.KERNEL_OPERATIONS - own_length(expr, len(expr.inputs))
            for operand in expr.inputs:
                if operand in lengths and sum(lengths[operand].values()) * len(expr.inputs) > room:
                    cuts.add(operand)
                    del lengths[operand]
            length = _length_of(expr, lengths)
        if expr.output not in held:
            lengths[expr.output] = length
        for operand in expr.inputs:
            if last_use[operand] is expr:
                lengths.pop(operand, None)
    return cuts


def _length_of(expr: Expr, lengths: dict[TensorView, dict[Expr, int]]) -> dict[Expr, int]:
    """Return the length in parts, so that what two operands share is counted once."""
    operands = [lengths[operand] for operand in expr.inputs if operand in lengths]
    own = own_length(expr, len(expr.inputs))
    if isinstance(expr, ViewOp):
        return {expr: own + sum(sum(operand.values()) for operand in operands)}
    return reduce(operator.or_, [*sorted(operands, key=len, reverse=True), {expr: own}])


def _tangled(root: TensorView, held: Set[TensorView]) -> TensorView | None:
    try:
        inline_producers(root, held)
    except TangledIndexError as error:
        return error.tensor
    return None
