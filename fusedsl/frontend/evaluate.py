"""From a Fusion back to JAX operations, one at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from fusedsl.frontend.calling import as_arrays, frozen, in_order
from fusedsl.frontend.specialize import specialize
from fusedsl.ir.base import Expr
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.nodes import (
    ComplexOp,
    ElementwiseOp,
    FullOp,
    IotaOp,
    OpaqueOp,
    PartOp,
    ReductionOp,
    ViewOp,
)
from fusedsl.ir.operations import OPERATIONS


def as_function(fusion: Fusion) -> Callable[..., Any]:
    """What `fusion` computes now, as a JAX function. Several results come as a tuple."""
    fusion = frozen(fusion)

    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = in_order(fusion, args, kwargs)
        arrays = as_arrays(fusion, arguments)
        results = evaluate(specialize(fusion, arguments), arrays)
        return results[0] if len(results) == 1 else tuple(results)

    function.__name__ = function.__qualname__ = fusion.name
    return function


def evaluate(fusion: Fusion, args: Sequence[Any]) -> list[Any]:
    """`fusion` has known shapes."""
    values = dict(zip(fusion.inputs, args, strict=True))
    for expr in fusion.exprs():
        results = _apply(expr, [values[operand] for operand in expr.inputs])
        values.update(zip(expr.outputs, results, strict=True))
    return [values[tensor] for tensor in fusion.outputs]


def _apply(expr: Expr, operands: list[Any]) -> list[Any]:
    match expr:
        case FullOp(literal=literal):
            return [lax.full(expr.output.sizes, literal.array)]
        case IotaOp(axis=axis, dtype=dtype):
            return [lax.broadcasted_iota(dtype, expr.output.sizes, axis)]
        case ElementwiseOp(operation=operation, dtype=dtype):
            row = OPERATIONS[operation]
            return [row.jax(*operands, *([dtype] if row.result == "given" else []))]
        case ViewOp(view=view):
            return [view.evaluate(*operands)]
        case ReductionOp(monoid=monoid, axes=axes):
            return monoid.evaluate(operands, axes)
        case ComplexOp():
            return [lax.complex(*operands)]
        case PartOp(part=part):
            return [getattr(operands[0], part)]
        case OpaqueOp(run=run):
            return run(*operands)
    raise NotImplementedError(type(expr))
