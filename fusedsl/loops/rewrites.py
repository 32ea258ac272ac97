"""Rewrites that put regions in the form which their plans and their lowering rely on."""

from collections.abc import Sequence

from fusedsl.ir.control_flow import LoopOp, RegionOp, SwitchOp, WhileOp
from fusedsl.ir.edit.cloner import Cloner, rewrite
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard, located_at, postorder, uses_in
from fusedsl.ir.matmul import is_matmul
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp, is_view
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import (
    TensorView,
    before_broadcasts,
    define,
    literal_of,
    operands_of,
    redefine,
    unbroadcast,
)
from fusedsl.ir.views import DynamicSlice, Transpose, Update
from fusedsl.loops.independence import is_free
from fusedsl.ops.elementwise import where
from fusedsl.ops.views import broadcast_in_dim, transpose, view
from fusedsl.passes.algebra import ExpandSmallPowers
from fusedsl.passes.simplify import simplify

_CHEAP_BRANCHES = 64  # operations in all, which take as long as one jump that is mispredicted
_MOST_SELECTED = 4  # elements in a tensor of such branches


def prepare_regions(fusion: Fusion) -> Fusion:
    """Return a simplified Fusion in which no two regions share a body."""
    return simplify(rewrite(fusion, _prepare_region))


def prepare_body(body: Fusion) -> Fusion:
    """Rewrite what runs in a loop's kernel, in place of the passes that other kernels get."""
    body = simplify(rewrite(body, _select_or_prepare))
    exprs = body.exprs()
    uses, results = uses_in(exprs), set(body.outputs)

    def rule(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        is_last_use = any(len(uses[x]) == 1 and x not in results for x in expr.inputs[:1])
        if isinstance(expr, ViewOp) and isinstance(expr.view, Transpose) and is_last_use:
            return [_transpose_matmul(operands[0], expr.view.permutation)]
        if isinstance(expr, ElementwiseOp) and expr.operation == "select":
            return [_select_in_box(*operands)]
        return redefine(expr, operands)

    return ExpandSmallPowers()(rewrite(body, rule))


def _prepare_region(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
    if not isinstance(expr, RegionOp):
        return redefine(expr, operands)
    bodies = [with_explicit_selects(expr)] if isinstance(expr, WhileOp) else expr.bodies
    bodies = list(map(prepare_body, bodies))
    if isinstance(expr, LoopOp):
        bodies = [_accumulate_in_boxes(expr.with_bodies(bodies, operands))]
    return define(expr.with_bodies(bodies, operands))


def _accumulate_in_boxes(loop: LoopOp) -> Fusion:
    """Return a body that adds to just a box of a total, as the gradient of `x[i]` has to.

        total + update(zeros, box, i)     ->     update(total, dynamic_slice(total, i) + box, i)

    Adding 0.0 would change -0.0, but a total that starts from 0.0 and only grows never has one.
    """
    body = loop.body
    starts = zip(
        loop.inputs[loop.carried], body.inputs[loop.carried], loop.next_carries, strict=True
    )
    sums = [_sums_from(carry, last) for first, carry, last in starts if _is_zero(first)]
    totals = dict(pair for own in sums for pair in own)

    def rule(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        if (at := totals.get(expr.outputs[0])) is None:
            return redefine(expr, operands)
        return [_add_to_total(operands[at], operands[1 - at])]

    return rewrite(body, rule) if totals else body


def _is_zero(x: TensorView) -> bool:
    literal = literal_of(before_broadcasts(x))
    return literal is not None and not any(literal.bits)


def _sums_from(carry: TensorView, last: TensorView) -> list[tuple[TensorView, int]]:
    """List the additions that lead from `carry` to `last`, each with its running total's place."""
    paths: dict[TensorView, list[tuple[TensorView, int]]] = {carry: []}
    for total in postorder([last], lambda x: operands_of(x, "add")):
        for at, operand in enumerate(operands_of(total, "add")):
            if operand in paths:
                paths[total] = [*paths[operand], (total, at)]
    return paths.get(last, [])


def _add_to_total(total: TensorView, term: TensorView) -> TensorView:
    match term.definition:
        case ViewOp(inputs=(zeros, box, *starts), view=Update() as update) if _is_zero(zeros):
            old = view(DynamicSlice(update.batch_axes, box.shape), total, *starts)
            return view(update, total, old + box, *starts)
    return total + term


def _select_or_prepare(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
    """Compute all of some cheap branches, so that a step stays one piece of straight code.

    switch(i, x, [log1p, expm1])     ->     where(i >= 1, expm1(x), log1p(x))
    """
    if not isinstance(expr, SwitchOp) or not _are_cheap(expr.bodies):
        return _prepare_region(expr, operands)
    number, *given = operands
    chosen = _inline(expr.bodies[0], given)
    for case, body in enumerate(expr.bodies[1:], 1):
        pairs = zip(_inline(body, given), chosen, strict=True)
        chosen = [where(number >= case, later, earlier) for later, earlier in pairs]
    return chosen


def _are_cheap(branches: Sequence[Fusion]) -> bool:
    exprs = [expr for body in branches for expr in body.exprs() if not is_free(expr)]
    if len(branches) == 1:
        return not any(isinstance(expr, RegionOp) for expr in exprs)
    tensors = [*branches[0].outputs, *(tensor for expr in exprs for tensor in expr.outputs)]
    costs = [OPERATIONS[x.operation].cost for x in exprs if isinstance(x, ElementwiseOp)]
    is_small = len(costs) == len(exprs) and all(x.size <= _MOST_SELECTED for x in tensors)
    return is_small and sum(costs) <= _CHEAP_BRANCHES


def _inline(body: Fusion, operands: Sequence[TensorView]) -> list[TensorView]:
    values = dict(zip(body.inputs, operands, strict=True))
    for expr in body.exprs():
        with located_at(expr.location):
            results = redefine(expr, [values[operand] for operand in expr.inputs])
        values.update(zip(expr.outputs, results, strict=True))
    return [values[output] for output in body.outputs]


def _transpose_matmul(x: TensorView, permutation: Sequence[int]) -> TensorView:
    """Transpose `x`. A matmul, such as a weight's gradient, is made in the new layout at once.

    (a @ b).T     ->     b.T @ a.T
    """
    if not isinstance(dot := x.definition, ReductionOp) or not is_matmul(dot):
        return transpose(x, permutation)
    kept = [axis for axis in range(dot.inputs[0].ndim) if axis not in dot.axes]
    order = [*(kept[axis] for axis in permutation), *dot.axes]
    operands = tuple(transpose(operand, order) for operand in dot.inputs)
    return define(ReductionOp(operands, dot.monoid, tuple(range(len(kept), len(order)))))[0]


def _select_in_box(test: TensorView, new: TensorView, old: TensorView) -> TensorView:
    """Choose between an array and its updates, as `vmap` does, so that it can change in place.

    where(p, update(x, box, i), x)     ->     update(x, where(p, box, dynamic_slice(x, i)), i)
    """
    core, along = unbroadcast(test)
    updates, source = [], new
    while is_view(update := source.definition, Update) and all(
        update.inputs[1].shape[axis] == old.shape[axis] for axis in along
    ):
        updates.append(update)
        source = update.inputs[0]
    if source is not old:
        return where(test, new, old)
    for update in reversed(updates):
        assert isinstance(update.view, Update)
        _, box, *starts = update.inputs
        kept = view(DynamicSlice(update.view.batch_axes, box.shape), old, *starts)
        box = where(broadcast_in_dim(core, box.shape, along), box, kept)
        old = view(update.view, old, box, *starts)
    return old


def with_explicit_selects(loop: WhileOp) -> Fusion:
    """Return the body of a while loop, so that it itself keeps the parts that have finished.

    x < limit, x * 2     ->     x < limit, where(x < limit, x * 2, x)
    """
    if not loop.test.ndim:
        return loop.body
    cloner = Cloner(loop.body.name, loop.body.inputs)
    test, *stepped = cloner.clones_of(loop.body.outputs)
    pairs = zip(stepped, cloner.fusion.inputs[loop.carried], strict=True)
    with FusionGuard(cloner.fusion), located_at(loop.location):
        along = range(test.ndim)
        kept = [where(broadcast_in_dim(test, old.shape, along), new, old) for new, old in pairs]
    cloner.fusion.outputs = [test, *kept]
    return cloner.fusion
