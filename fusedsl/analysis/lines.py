"""What is known before running about a tensor that is made from iotas and constants."""

from fusedsl.analysis.affine import as_affine
from fusedsl.analysis.body import Body, Constant
from fusedsl.analysis.inlining import inline_producers
from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.fusion import exprs_behind
from fusedsl.ir.index import Index
from fusedsl.ir.nodes import OpaqueOp, ReductionOp
from fusedsl.ir.tensor import TensorView


def line_of(starts: TensorView) -> tuple[int, int, int | None] | None:
    """Return (first, step, axis), if `starts` is `first + step * its coordinate along axis`."""
    body = _inlined_body(starts)
    match as_affine("convert", body.results, starts.dtype):
        case Index(terms=(), constant=first):
            return first, 1, None
        case Index(terms=((variable, step),), constant=first) if variable in body.variables:
            return first, step, body.variables.index(variable)
    return None


def counted_axis(starts: TensorView, extent: int) -> int | None:
    """Return the axis along which `starts` is `range(extent)`, if it varies along no other."""
    match line_of(starts):
        case (0, 1, int(axis)) if starts.sizes[axis] == extent:
            return axis
    return None


def is_known_true(condition: TensorView) -> bool:
    [result] = _inlined_body(condition).results
    return isinstance(result, Constant) and bool(result.literal.value)


def _inlined_body(tensor: TensorView) -> Body:
    """Return the body of `tensor`, with every producer inlined that can be."""
    exprs = exprs_behind([tensor.definition] if tensor.definition else [])
    stored = OpaqueOp | ReductionOp | RegionOp
    held = {t for expr in exprs if isinstance(expr, stored) for t in expr.outputs}
    return inline_producers(tensor, {*held, *tensor.fusion.inputs})
