"""What is known before running about a tensor that is made from iotas and constants."""

from typing import Any

from fusedsl.access.affine import as_affine
from fusedsl.access.inlining import expand
from fusedsl.ir.fusion import exprs_behind
from fusedsl.ir.index import Index
from fusedsl.ir.nodes import OpaqueOp, ReductionOp
from fusedsl.ir.tensor import TensorView


def line_of(starts: TensorView) -> tuple[int, int, int | None] | None:
    """(first, step, axis), if `starts` is `first + step * its coordinate along axis`."""
    body = _expanded(starts)
    match as_affine("convert", body.results, starts.dtype):
        case Index(terms=(), constant=first):
            return first, 1, None
        case Index(terms=((variable, step),), constant=first) if variable in body.variables:
            return first, step, body.variables.index(variable)
    return None


def counted_axis(starts: TensorView, extent: int) -> int | None:
    """The axis along which `starts` is `range(extent)`, if it varies along no other."""
    match line_of(starts):
        case (0, 1, int(axis)) if starts.sizes[axis] == extent:
            return axis
    return None


def is_known_true(condition: TensorView) -> bool:
    literal = getattr(_expanded(condition).results[0], "literal", None)
    return literal is not None and literal.value


def _expanded(tensor: TensorView) -> Any:
    """The body of `tensor`, with all inlined that can be."""
    exprs = exprs_behind([tensor.definition] if tensor.definition else [])
    held = {t for expr in exprs if isinstance(expr, OpaqueOp | ReductionOp) for t in expr.outputs}
    return expand(tensor, {*held, *tensor.fusion.inputs})
