"""Evaluates a Fusion as JAX operations, one at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from fusedsl.frontend.calling import as_arrays, order_arguments, verified_copy
from fusedsl.frontend.specialize import specialize
from fusedsl.ir import nodes
from fusedsl.ir.dtypes import COMPLEX_OF, F64, I64, U64
from fusedsl.ir.fusion import Expr, Fusion, Location
from fusedsl.ir.jax_algebra import reduce_arrays
from fusedsl.ir.matmul import Dot, multiply_matrices
from fusedsl.ir.operations import OPERATIONS
from fusedsl_primitives import plain_settings

_WIDE = frozenset({F64, I64, U64, COMPLEX_OF[F64]})


def as_function(fusion: Fusion) -> Callable[..., Any]:
    """Return what `fusion` computes now as a JAX function. Several results come as a tuple."""
    fusion = verified_copy(fusion)

    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = order_arguments(fusion, args, kwargs)
        arrays = as_arrays(fusion, arguments)
        results = evaluate(specialize(fusion, arguments), arrays)
        return results[0] if len(results) == 1 else tuple(results)

    function.__name__ = function.__qualname__ = fusion.name
    return function


def evaluate(fusion: Fusion, args: Sequence[Any]) -> list[Any]:
    """Apply `fusion`, whose shapes must be known, to JAX values."""
    values, exprs = dict(zip(fusion.inputs, args, strict=True)), fusion.exprs()
    tensors = (*fusion.inputs, *(tensor for expr in exprs for tensor in expr.outputs))
    # A function may have turned 64-bit types on for some of its lines only.
    with plain_settings(x64=any(tensor.dtype in _WIDE for tensor in tensors)):
        for expr in exprs:
            operands = [values[operand] for operand in expr.inputs]
            if isinstance(expr, nodes.OpaqueOp):
                results = expr.run(*operands)
            else:
                results = _caller_at(expr.location)(_apply, expr, operands)
            values.update(zip(expr.outputs, results, strict=True))
    return [values[tensor] for tensor in fusion.outputs]


@functools.lru_cache(maxsize=4096)
def _caller_at(location: Location) -> Callable[..., Any]:
    """Make a caller that seems to be at `location`: JAX takes source lines from the stack."""
    caller = lambda function, *args: function(*args)  # noqa: E731  (all of it must lie on one line)
    if location is not None:
        caller.__code__ = caller.__code__.replace(
            co_filename=location[0], co_firstlineno=location[1]
        )
    return caller


def _apply(expr: Expr, operands: list[Any]) -> list[Any]:
    match expr:
        case nodes.FullOp(literal=literal):
            return [lax.full(expr.output.sizes, literal.array)]
        case nodes.IotaOp(axis=axis, dtype=dtype):
            return [lax.broadcasted_iota(dtype, expr.output.sizes, axis)]
        case nodes.ElementwiseOp(operation=operation, dtype=dtype):
            row = OPERATIONS[operation]
            return [row.jax(*operands, *([dtype] if row.result == "given" else []))]
        case nodes.ViewOp(view=view) | nodes.OverwriteOp(view=view):
            return [view.evaluate(*operands)]
        case nodes.ReductionOp(monoid=Dot()):
            return [multiply_matrices(expr, operands)]
        case nodes.ReductionOp(monoid=monoid, axes=axes):
            return reduce_arrays(monoid, operands[0].shape, axes, *operands)
        case nodes.ComplexOp():
            return [lax.complex(*operands)]
        case nodes.PartOp(part=part):
            return [getattr(operands[0], part)]
    raise NotImplementedError(type(expr))
