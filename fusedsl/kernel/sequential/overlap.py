"""Overlaps the steps of a scan whose body is one long chain, with only short cycles in it.

In a cascade of filters, stage n of a step needs only stage n - 1 of the same step and stage n of
the step before. A processor looks too few instructions ahead to see that. So several steps are
written out, and their statements sorted by when they can start:

    a0 b0 c0 a1 b1 c1     ->     a0 b0 a1 c0 b1 c1
"""

from collections.abc import Sequence
from typing import cast

from fusedsl.ir.control_flow import RegionOp, ScanOp
from fusedsl.ir.fusion import Expr
from fusedsl.ir.nodes import ElementwiseOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.nodes import Allocate, Block, Buffer, Compute, Load, Statement, Store
from fusedsl.loops.independence import is_free
from fusedsl.loops.plan import MOST_VECTORS

_STEPS = 4  # that overlap
_LOOKAHEAD = 128  # operations in a chain, beyond which a processor no longer overlaps steps itself
_MOST_OPERATIONS = 1024  # in a body, whose code is repeated
_FEWEST_STEPS = 256  # that earn the longer compilation


def steps_to_overlap(scan: ScanOp) -> int:
    """Return how many steps an iteration should take, from the times at which they could end."""
    exprs = [expr for expr in scan.body.exprs() if not is_free(expr)]
    is_long = cast(int, scan.length) >= _FEWEST_STEPS and len(exprs) <= _MOST_OPERATIONS
    tensors = (tensor for expr in exprs for tensor in expr.outputs)
    if not is_long or any(isinstance(expr, RegionOp) for expr in exprs):
        return 1
    if any(tensor.size > MOST_VECTORS for tensor in tensors):  # a nest might have loops
        return 1
    ready: dict[TensorView, int] = {}
    ends = []
    for _ in range(_STEPS):
        for expr in scan.body.exprs():
            start = max((ready.get(operand, 0) for operand in expr.inputs), default=0)
            ready.update(dict.fromkeys(expr.outputs, start + _latency(expr)))
        ends.append(max((ready.get(output, 0) for output in scan.body.outputs), default=0))
        pairs = zip(scan.body.inputs[scan.carried], scan.next_carries, strict=True)
        ready = {carry: ready.get(following, 0) for carry, following in pairs}
    is_one_chain = _LOOKAHEAD <= ends[0] >= sum(map(_latency, exprs)) / 2
    return _STEPS if is_one_chain and ends[-1] <= 2 * ends[0] else 1


def _latency(expr: Expr) -> int:
    return OPERATIONS[expr.operation].cost if isinstance(expr, ElementwiseOp) else not is_free(expr)


def interleave(statements: Sequence[Statement]) -> list[Statement]:
    """Sort a block by when each statement can start. A buffer's accesses keep their order."""
    if any(isinstance(statement, Block) for statement in statements):
        return list(statements)
    starts: dict[Statement, int] = {}
    ends: dict[Statement, int] = {}
    last: dict[Buffer, int] = {}
    for statement in statements:
        start = max((ends.get(value, 0) for value in statement.uses()), default=0)
        if isinstance(statement, Load | Store | Allocate) and not statement.buffer.is_read_only:
            start = last[statement.buffer] = max(start, last.get(statement.buffer, 0))
        cost = OPERATIONS[statement.operation].cost if isinstance(statement, Compute) else 1
        starts[statement], ends[statement] = start, start + cost
    return sorted(statements, key=starts.__getitem__)
