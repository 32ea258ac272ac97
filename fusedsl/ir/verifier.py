"""Checks that a Fusion is well formed. Symbolic extents pass, and are checked once they are bound.

A check yields its faults, and only the first is asked for, so each test may rely on those above it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir import dtypes, nodes, views
from fusedsl.ir.control_flow import LoopOp, RegionOp, ScanOp, SwitchOp, WhileOp
from fusedsl.ir.declarations import alias_fault
from fusedsl.ir.dtypes import BOOL, I32
from fusedsl.ir.edit.attributes import needed_by, vals_in
from fusedsl.ir.extent import Scalar, Shape, may_equal, may_match
from fusedsl.ir.fusion import Expr, Fusion, Statement, TensorType
from fusedsl.ir.nodes import Visitor
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView

Faults = Iterator[str]


def verify(fusion: Fusion) -> None:
    """Raise FusionError for the first thing that is wrong with `fusion`."""
    if fault := next(_faults(fusion), None):
        raise FusionError(f"{fusion.name} is not well formed: {fault}")


def fault_of(expr: Expr) -> str | None:
    """Return what is wrong with the operands or attributes of `expr`, which may be in no Fusion."""
    return next(_ExprChecks().visit(expr) or iter(()), None)


def _faults(fusion: Fusion) -> Faults:
    earlier: dict[str, Statement] = {}
    for statement in fusion.container:
        if statement.fusion is not fusion or statement.name in earlier:
            yield f"{statement.name} is another Fusion's, or shares its name"
        for val in needed_by(statement):
            if earlier.get(val.name) is not val:
                yield f"{statement.name} needs {val.name}, which does not come before it"
        if isinstance(statement, Expr):
            if fault := fault_of(statement):
                yield f"{statement}: {fault}"
            if statement.result_types() != [tensor.type for tensor in statement.outputs]:
                yield f"{statement}: its results have other types than it gives"
        earlier[statement.name] = statement
    ends = (*fusion.inputs, *fusion.outputs, *vals_in(tuple(fusion.assumptions)), *fusion.effects)
    yield from (f"{x!r} is not in it" for x in ends if x not in fusion)
    undefined = [tensor for tensor in fusion.container.of(TensorView) if not tensor.definition]
    if set(undefined) != set(fusion.inputs) or len(undefined) != len(fusion.inputs):
        yield f"the inputs are {fusion.inputs}, but {undefined} have no definition"
    yield from _alias_faults(fusion)


def _alias_faults(fusion: Fusion) -> Faults:
    if len(set(fusion.aliases.values())) != len(fusion.aliases):
        yield "two outputs overwrite one input"
    for result, argument in fusion.aliases.items():
        if result not in range(len(fusion.outputs)) or argument not in range(len(fusion.inputs)):
            yield f"there is no output {result} to overwrite input {argument}"
        elif fault := alias_fault(fusion.outputs[result], fusion.inputs[argument]):
            yield fault


def _may_rise(*extents: Any) -> bool:
    known = [n for n in extents if not isinstance(n, Scalar)]
    return known == sorted(known)


def _are_axes(axes: Sequence[int], ndim: int) -> bool:
    """Tell whether these are distinct axes, in rising order."""
    return list(axes) == [axis for axis in range(ndim) if axis in axes]


def shape_faults(shape: Shape) -> Faults:
    if not all(_may_rise(0, extent) for extent in shape):
        yield f"the shape {list(shape)} has a negative extent"


def _operand_faults(expr: Expr, types: Sequence[Any]) -> Faults:
    """Check that the operands have these dtypes, and one shape."""
    if [x.dtype for x in expr.inputs] != list(types):
        yield f"it takes operands of ({', '.join(map(str, types))})"
    for x in expr.inputs[1:]:
        if not may_match(x.shape, expr.inputs[0].shape):
            yield f"the shapes {list(expr.inputs[0].shape)} and {list(x.shape)} must be equal"


class _ExprChecks(Visitor):
    def visit_FullOp(self, expr: nodes.FullOp | nodes.ExtentOp | nodes.IotaOp) -> Faults:
        yield from _operand_faults(expr, [])
        yield from shape_faults(expr.shape)
        if expr.result_types()[0].dtype not in dtypes.ALL:
            yield "its type must be real"

    visit_ExtentOp = visit_FullOp

    def visit_IotaOp(self, expr: nodes.IotaOp) -> Faults:
        yield from self.visit_FullOp(expr)
        if expr.axis not in range(len(expr.shape)):
            yield f"it has no axis {expr.axis}"

    def visit_ElementwiseOp(self, expr: nodes.ElementwiseOp) -> Faults:
        row = OPERATIONS.get(expr.operation)
        if row is None or len(expr.inputs) != row.arity:
            yield f"there is no operation {expr.operation!r} of {len(expr.inputs)} operands"
            return
        dtype = expr.inputs[-1].dtype
        condition = [BOOL] if expr.operation == "select" else []
        yield from _operand_faults(expr, condition + [dtype] * (row.arity - len(condition)))
        if dtype not in row.accepts:
            yield f"it does not take {dtype}"
        results = {"same": [dtype], "bool": [BOOL], "given": dtypes.ALL}[row.result]
        changes_width = expr.operation == "bitcast" and expr.dtype.itemsize != dtype.itemsize
        if expr.dtype not in results or changes_width:
            yield f"it cannot give {expr.dtype}"

    def visit_ReductionOp(self, expr: nodes.ReductionOp) -> Faults:
        yield from expr.monoid.faults(expr.axes)
        yield from _operand_faults(expr, expr.monoid.operand_dtypes)
        if not _are_axes(expr.axes, expr.inputs[0].ndim):
            yield f"{expr.inputs[0].signature} has no axes {expr.axes}"

    def visit_ComplexOp(self, expr: nodes.ComplexOp) -> Faults:
        if len(expr.inputs) != 2 or expr.inputs[0].dtype not in dtypes.PART_OF.values():
            yield "it takes two operands of float32 or float64"
        yield from _operand_faults(expr, [expr.inputs[0].dtype] * 2)

    def visit_PartOp(self, expr: nodes.PartOp) -> Faults:
        is_complex = [x.dtype in dtypes.COMPLEX for x in expr.inputs] == [True]
        if not is_complex or expr.part not in ("real", "imag"):
            yield "it takes the real or the imaginary part of one complex operand"

    def visit_ViewOp(self, expr: nodes.ViewOp) -> Faults:
        count = _VIEW_OPERANDS.get(type(expr.view), len(expr.inputs) or 1)
        if len(expr.inputs) != count:
            yield f"it takes {count} operands"
        if expr.inputs[0].dtype not in dtypes.ALL:
            yield f"it does not take {expr.inputs[0].dtype}"
        yield from _ViewChecks().visit(expr.view, *expr.inputs) or ()
        yield from shape_faults(expr.view.result_shape([x.shape for x in expr.inputs]))

    def visit_ScanOp(self, expr: ScanOp) -> Faults:
        yield from _loop_faults(expr)
        yield from shape_faults((expr.length,))
        for stack in expr.inputs[expr.carried.stop :]:
            if not may_match(stack.shape[:1], (expr.length,)):
                yield f"{stack.signature} has no row for each of {expr.length} steps"
        yield from _body_faults(expr)
        yield from _carry_faults(expr)

    def visit_WhileOp(self, expr: WhileOp) -> Faults:
        yield from _loop_faults(expr)
        if expr.carried.stop != len(expr.inputs):
            yield "its operands must be invariants and carries"
        yield from _body_faults(expr)
        if not expr.body.outputs or expr.test.dtype != BOOL:
            yield "its body's first result must be a test, of bool"
        yield from _carry_faults(expr)
        for carry in expr.inputs[expr.carried]:
            if not may_match(carry.shape[: expr.test.ndim], expr.test.shape):
                yield f"the axes of its test, {list(expr.test.shape)}, must lead {carry.signature}"

    def visit_SwitchOp(self, expr: SwitchOp) -> Faults:
        if not expr.subgraphs or [x.type for x in expr.inputs[:1]] != [((), I32)]:
            yield "it needs a branch, and an index of int32 with no axes"
        yield from _body_faults(expr)
        first = [x.type for x in expr.bodies[0].outputs]
        for body in expr.bodies[1:]:
            if not _may_have(body.outputs, first):
                yield f"one branch gives {_spelled(first)}, and another {_spelled(body.outputs)}"


def _may_have(tensors: Sequence[TensorView], types: Sequence[TensorType]) -> bool:
    return len(tensors) == len(types) and all(
        x.dtype == dtype and may_match(x.shape, shape)
        for x, (shape, dtype) in zip(tensors, types, strict=True)
    )


def _spelled(values: Sequence[TensorView | TensorType]) -> str:
    return f"({', '.join(f'{x.dtype}{list(x.shape)}' for x in values)})"


def _loop_faults(loop: LoopOp) -> Faults:
    if len(loop.subgraphs) != 1:
        yield "it needs one body"
    if not _may_rise(0, loop.carried.start, loop.carried.stop, len(loop.inputs)):
        yield f"it has no {loop.num_invariants} invariants and {loop.num_carries} carries"


def _body_faults(region: RegionOp) -> Faults:
    """Check each body by itself, and against the types that it is given."""
    given = region.given_types
    for body in region.bodies:
        yield from (f"in its body, {fault}" for fault in _faults(body))
        if not _may_have(body.inputs, given):
            yield f"its body takes {_spelled(body.inputs)}, and is given {_spelled(given)}"
        if body.effects or body.aliases or body.schedule:
            yield "a body can have no effects, aliases or schedule"
        if any(x.dtype not in dtypes.ALL for x in (*body.inputs, *body.outputs)):
            yield "a body takes and gives real arrays"


def _carry_faults(loop: LoopOp) -> Faults:
    before = [x.type for x in loop.body.inputs[loop.carried]]
    if not _may_have(loop.next_carries, before):
        yield f"its carries go from {_spelled(before)} to {_spelled(loop.next_carries)}"


_VIEW_OPERANDS: dict[type, int] = {views.Pad: 2, views.Gather: 2} | dict.fromkeys(
    [views.Broadcast, views.Copy, views.Flip, views.Reshape, views.Slice, views.Transpose], 1
)


class _ViewChecks(Visitor):
    """Checks that keep each view from reading outside its operands."""

    def visit_Broadcast(self, view: views.Broadcast, x: TensorView) -> Faults:
        if len(view.axes) != x.ndim or not _are_axes(view.axes, len(view.shape)):
            yield f"{x.signature} cannot lie along the axes {view.axes} of {list(view.shape)}"
        for extent, axis in zip(x.shape, view.axes, strict=True):
            if extent != 1 and not may_equal(extent, view.shape[axis]):
                yield f"the extents {extent} and {view.shape[axis]} must be equal"

    def visit_Reshape(self, view: views.Reshape, x: TensorView) -> Faults:
        if not vals_in((x.shape, view.shape)) and math.prod(x.shape) != math.prod(view.shape):
            yield f"cannot reshape {list(x.shape)} to {list(view.shape)}"

    def visit_Transpose(self, view: views.Transpose, x: TensorView) -> Faults:
        if sorted(view.permutation) != list(range(x.ndim)):
            yield f"{view.permutation} is not an order of the axes of {x.signature}"

    def visit_Flip(self, view: views.Flip, x: TensorView) -> Faults:
        if not _are_axes(view.axes, x.ndim):
            yield f"{x.signature} has no axes {view.axes}"

    def visit_Slice(self, view: views.Slice, x: TensorView) -> Faults:
        if {len(view.starts), len(view.stops), len(view.strides)} != {x.ndim}:
            yield f"it needs a range for each axis of {x.signature}"
        ranges = zip(view.starts, view.stops, view.strides, x.shape, strict=True)
        for start, stop, stride, n in ranges:
            if stride < 1 or not _may_rise(0, start, stop, n):
                yield f"{start}:{stop}:{stride} is not a range within {n} elements"

    def visit_Pad(self, view: views.Pad, x: TensorView, fill: TensorView) -> Faults:
        if [len(w) for w in view.widths] != [3] * x.ndim or any(w[2] < 0 for w in view.widths):
            yield f"{view.widths} are no widths for {x.signature}"
        if fill.type != ((), x.dtype):
            yield f"it cannot fill {x.signature} with {fill.signature}"

    def visit_Concatenate(self, view: views.Concatenate, *parts: TensorView) -> Faults:
        first, axis = parts[0], view.axis
        for x in parts:
            if x.dtype != first.dtype or x.ndim != first.ndim or axis not in range(x.ndim):
                yield f"{first.signature} and {x.signature} cannot be joined along axis {axis}"
            if not may_match(*(t.shape[:axis] + t.shape[axis + 1 :] for t in (first, x))):
                yield f"{list(first.shape)} and {list(x.shape)} may differ only along axis {axis}"

    def visit_Window(self, view: views.Window, *operands: TensorView) -> Faults:
        lists = view.sizes, view.strides, view.dilations
        fits = len(operands) == 1 and all(len(numbers) == operands[0].ndim for numbers in lists)
        if not fits or any(n < 1 for numbers in lists for n in numbers):
            yield "it needs a positive size, stride and dilation for each axis of one operand"

    def visit_DynamicSlice(self, view: views.DynamicSlice, *operands: TensorView) -> Faults:
        return _box_faults(view.batch_axes, operands[0], view.shape, operands[1:])

    def visit_Update(self, view: views.Update, x: TensorView, *others: TensorView) -> Faults:
        if not others or others[0].dtype != x.dtype:
            yield f"it needs an update of {x.dtype}"
        yield from _box_faults(view.batch_axes, x, others[0].shape, others[1:])

    def visit_Gather(self, view: views.Gather, x: TensorView, table: TensorView) -> Faults:
        offsets, collapsed, started, batched, paired = view.dimensions
        sizes, dropped = view.slice_sizes, (*collapsed, *batched)
        if table.dtype not in dtypes.INTEGERS or not may_match(table.shape[-1:], (len(started),)):
            yield f"{table.signature} is no table of starts along the axes {started}"
        if len(sizes) != x.ndim or not all(map(_may_rise, [0] * x.ndim, sizes, x.shape)):
            yield f"a box of {list(sizes)} does not fit in {x.signature}"
        groups = (collapsed, batched, sorted(dropped), sorted((*started, *batched)))
        if not all(_are_axes(axes, x.ndim) for axes in groups):
            yield f"{x.signature} has no distinct axes {collapsed}, {started} and {batched}"
        if any(sizes[axis] != 1 for axis in collapsed) or any(sizes[axis] > 1 for axis in batched):
            yield f"a box of {list(sizes)} cannot lose the axes {dropped}"
        kept = x.ndim - len(dropped)
        if len(offsets) != kept or not _are_axes(offsets, table.ndim - 1 + kept):
            yield f"the {kept} axes of a box cannot lie along {offsets}"
        if not _are_axes(sorted(paired), table.ndim - 1) or not may_match(
            tuple(x.shape[axis] for axis in batched), tuple(table.shape[axis] for axis in paired)
        ):
            yield f"the batch axes {batched} of {x.signature} are not {paired} of {table.signature}"


def _box_faults(
    batch_axes: Sequence[int], x: TensorView, box: Shape, starts: Sequence[TensorView]
) -> Faults:
    if len(box) != x.ndim or not all(map(_may_rise, box, x.shape)):
        yield f"a box of {list(box)} does not fit in {x.signature}"
    if len(starts) != x.ndim or not _are_axes(sorted(batch_axes), x.ndim):
        yield f"it needs a start for each axis of {x.signature}, and batch axes among them"
    batch = tuple(box[axis] for axis in batch_axes)
    if not may_match(batch, tuple(x.shape[axis] for axis in batch_axes)):
        yield "the box must be whole along its batch axes"
    for start in starts:
        if start.dtype not in dtypes.INTEGERS or not may_match(start.shape, batch):
            yield f"{start.signature} is no start"
