"""A program as rows, in the order in which they run, and the arcs by which values pass between."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fusedsl.ir.fusion import Expr, Location
from fusedsl.ir.nodes import ElementwiseOp, FullOp, OpaqueOp, ReductionOp, is_view
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Broadcast, Reshape
from fusedsl.program.program import CompiledKernel, KernelCall, Program, ShardedCall
from fusedsl.report.grouping import tally
from fusedsl.report.kernels import locations_of, results_by_buffer, sort_locations

MOST_ROWS = 120  # beyond which a row is a whole kernel, or a run of XLA's operations

Sources = frozenset[int]  # the rows that a value comes from


@dataclass
class Row:
    kind: str  # "argument", "kernel" or "xla"
    names: list[str]  # of its operations
    type: str = ""
    kernel: KernelCall | None = None
    locations: list[Location] = field(default_factory=list)
    sources: Sources = frozenset()

    @property
    def text(self) -> str:
        return tally(self.names)


def rows_of(program: Program) -> list[Row]:
    operations = sum(len(_operation_names(call)) for call in program.kernel_calls)
    drawing = _Drawing(is_detailed=operations + len(program.calls) <= MOST_ROWS)
    inputs = enumerate(program.fusion.inputs)
    rows = (Row("argument", [f"argument {number}"], _type_of(x)) for number, x in inputs)
    drawing.draw(program, [drawing.add(x, []) if drawing.is_detailed else Sources() for x in rows])
    return drawing.rows


def _is_shown(expr: Expr) -> bool:
    return not is_view(expr, Broadcast | Reshape) and not isinstance(expr, FullOp)


def _operation_names(call: KernelCall) -> list[str]:
    """List a kernel's operations, first those that tell most about it."""
    exprs = (expr for member in call.members for expr in member.part.fusion.exprs())
    return [expr.label for expr in sorted(filter(_is_shown, exprs), key=_weight, reverse=True)]


def _weight(expr: Expr) -> float:
    if isinstance(expr, ElementwiseOp):
        return OPERATIONS[expr.operation].cost
    return math.inf if isinstance(expr, ReductionOp) else 0


def _type_of(tensor: TensorView) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


class _Drawing:
    def __init__(self, is_detailed: bool) -> None:
        self.is_detailed, self.rows = is_detailed, list[Row]()

    def add(self, row: Row, operands: Iterable[Sources]) -> Sources:
        row.sources = row.sources.union(*operands)
        if not self.is_detailed and self.rows and row.kind == self.rows[-1].kind == "xla":
            last = self.rows.pop()
            row.names, row.type = last.names + row.names, ""
            row.locations = sort_locations([*last.locations, *row.locations])
            row.sources = (last.sources | row.sources) - {len(self.rows)}
        self.rows.append(row)
        return Sources([len(self.rows) - 1])

    def draw(self, program: Program, arguments: Sequence[Sources]) -> list[Sources]:
        values = dict(zip(program.fusion.inputs, arguments, strict=True))
        for expr in program.fusion.exprs():
            results = self._draw_call(expr, [values[x] for x in expr.inputs])
            values.update(zip(expr.outputs, results, strict=True))
        return [values[x] for x in program.fusion.outputs]

    def _draw_call(self, expr: Expr, operands: list[Sources]) -> list[Sources]:
        if isinstance(expr, ShardedCall):
            return self.draw(expr.on_one_device, operands)
        if isinstance(expr, KernelCall) and self.is_detailed:
            shares = expr.by_member(operands, [Sources()] * len(expr.outputs))
            return [x for member, own, _ in shares for x in self._draw_kernel(expr, member, own)]
        if isinstance(expr, KernelCall):
            row = Row("kernel", _operation_names(expr), "", expr, locations_of(expr))
        elif isinstance(expr, OpaqueOp):
            type_ = _type_of(expr.output) if expr.outputs else ""
            row = Row("xla", [expr.label], type_, None, sort_locations([expr.location]))
        else:
            return [Sources().union(*operands)]
        return [self.add(row, operands)] * len(expr.outputs)

    def _draw_kernel(
        self, call: KernelCall, member: CompiledKernel, operands: list[Sources]
    ) -> list[Sources]:
        """Add a row for each of a kernel's operations, and return the sources of its buffers."""
        fusion = member.part.fusion
        values = dict(zip(fusion.inputs, operands, strict=True))
        for expr in fusion.exprs():
            sources = Sources().union(*(values[x] for x in expr.inputs))
            if _is_shown(expr) or expr.output in set(fusion.outputs):
                type_, lines = _type_of(expr.output), sort_locations([expr.location])
                sources = self.add(Row("kernel", [expr.label], type_, call, lines), [sources])
            values.update(dict.fromkeys(expr.outputs, sources))
        results = results_by_buffer(member)
        return [values[results[buffer]] for buffer in member.lowered.kernel.outputs]
