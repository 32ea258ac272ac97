"""Runs a Fusion as JAX operations, one at a time, even the nodes that only passes make."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from fusedsl.ir import nodes
from fusedsl.ir.dtypes import COMPLEX_OF, F64, I64, U64
from fusedsl.ir.edit.cloner import rewrite
from fusedsl.ir.fusion import Expr, Fusion, Location
from fusedsl.ir.jax_algebra import reduce_arrays
from fusedsl.ir.nodes import GlueOp, OverwriteOp, ViewOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView, define, redefine, unbroadcast
from fusedsl.ir.views import DynamicSlice, Gather, Update
from fusedsl_primitives import as_whole_array, fence, plain_settings

_WIDE = frozenset({F64, I64, U64, COMPLEX_OF[F64]})


def evaluate(fusion: Fusion, *args: Any) -> list[Any]:
    """Apply `fusion`, whose shapes must be known, to JAX values."""
    values, exprs = dict(zip(fusion.inputs, args, strict=True)), fusion.exprs()
    tensors = (*fusion.inputs, *(tensor for expr in exprs for tensor in expr.outputs))
    # A function may have turned 64-bit types on for some of its lines only.
    with plain_settings(x64=any(tensor.dtype in _WIDE for tensor in tensors)):
        for expr in exprs:
            operands = [values[operand] for operand in expr.inputs]
            if isinstance(expr, nodes.ReductionOp) and expr.monoid.sides:
                operands = [_with_unit_axes(operand, values) for operand in expr.inputs]
            if isinstance(expr, nodes.OpaqueOp):
                results = expr.run(*operands)
            else:
                results = _caller_at(expr.location)(_apply, expr, operands)
            values.update(zip(expr.outputs, results, strict=True))
    return [values[tensor] for tensor in fusion.outputs]


def _with_unit_axes(operand: TensorView, values: dict[TensorView, Any]) -> Any:
    """Return a matmul's operand unbroadcast, since its M x N x K terms are too many to store."""
    core, axes = unbroadcast(operand)
    return lax.expand_dims(values[core], [a for a in range(operand.ndim) if a not in axes])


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
        case nodes.ReductionOp(monoid=monoid, axes=axes):
            return reduce_arrays(monoid, expr.inputs[0].sizes, axes, *operands)
        case nodes.ComplexOp():
            return [lax.complex(*operands)]
        case nodes.PartOp(part=part):
            return [getattr(operands[0], part)]
    raise NotImplementedError(type(expr))


def run_by_xla(fusion: Fusion) -> Callable[..., list[Any]]:
    """Return `fusion` as a function, with fences where XLA is known to get an operation wrong."""
    safe = rewrite(fusion, lambda expr, operands: redefine(expr, guarded(expr, operands)))
    return functools.partial(evaluate, safe)


def guarded(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
    """Return the operands behind the fences and barriers that `binder_for` gives an equation."""
    match expr:
        case OverwriteOp(view=Update()) | ViewOp(view=Update()):
            return [operands[0], *map(fenced, operands[1:])]
        case ViewOp(view=DynamicSlice() | Gather()):
            return [_behind(lambda x: [as_whole_array(x)], operands[0]), *operands[1:]]
    return operands


def fenced(x: TensorView) -> TensorView:
    """Return `x` as an array that XLA stores before anything reads it."""
    return _behind(fence, x)


def _behind(guard: Callable[..., list[Any]], x: TensorView) -> TensorView:
    return define(GlueOp((x,), "fence", guard, (x.type,)))[0]
