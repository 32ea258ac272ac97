"""Runs a Fusion as JAX operations, one at a time, even the nodes that only passes make."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

import fusedsl_primitives as primitives  # an unsupported JAX has only some of its names
from fusedsl.backends.xla.control_flow import run_region
from fusedsl.ir import nodes
from fusedsl.ir.control_flow import RegionOp, nested_exprs
from fusedsl.ir.dtypes import COMPLEX_OF, F64, I64, U64, DType, widened
from fusedsl.ir.edit.cloner import rewrite
from fusedsl.ir.fusion import Expr, Fusion, Location
from fusedsl.ir.monoids import ArgExtremum, BinaryReduction, Grouped, Monoid, Welford
from fusedsl.ir.nodes import GlueOp, OverwriteOp, ViewOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import TensorView, define, redefine, unbroadcast
from fusedsl.ir.views import DynamicSlice, Gather, Update

_WIDE = frozenset({F64, I64, U64, COMPLEX_OF[F64]})


def evaluate(fusion: Fusion, *args: Any) -> list[Any]:
    """Apply `fusion`, whose shapes must be known, to JAX values."""
    values, exprs = dict(zip(fusion.inputs, args, strict=True)), fusion.exprs()
    tensors = (*fusion.inputs, *(tensor for expr in nested_exprs(exprs) for tensor in expr.outputs))
    # A function may have turned 64-bit types on for some of its lines only.
    with primitives.plain_settings(x64=any(tensor.dtype in _WIDE for tensor in tensors)):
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
        case RegionOp():
            return run_region(expr, operands, evaluate)
    raise NotImplementedError(type(expr))


def run_by_xla(fusion: Fusion) -> Callable[..., list[Any]]:
    """Return `fusion` as a function, with fences where XLA is known to get an operation wrong."""
    return functools.partial(evaluate, rewrite(fusion, _redefine_guarded))


def _redefine_guarded(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
    """Define `expr` on guarded operands, or with such guards throughout its bodies."""
    if isinstance(expr, RegionOp):
        bodies = [rewrite(body, _redefine_guarded) for body in expr.bodies]
        return define(expr.with_bodies(bodies, operands))
    return redefine(expr, guarded(expr, operands))


def guarded(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
    """Return the operands behind the fences and barriers that `binder_for` gives an equation."""
    match expr:
        case OverwriteOp(view=Update()) | ViewOp(view=Update()):
            return [operands[0], *map(fenced, operands[1:])]
        case ViewOp(view=DynamicSlice() | Gather()):
            return [_behind(lambda x: [primitives.as_whole_array(x)], operands[0]), *operands[1:]]
    return operands


def fenced(x: TensorView) -> TensorView:
    """Return `x` as an array that XLA stores before anything reads it."""
    return _behind(primitives.fence, x)


def _behind(guard: Callable[..., list[Any]], x: TensorView) -> TensorView:
    return define(GlueOp((x,), "fence", guard, (x.type,)))[0]


_EVERYWHERE = np.True_

_FOLDS: dict[str, Any] = {
    "add": lambda x, axes: jnp.sum(x, axes, dtype=x.dtype),
    "mul": lambda x, axes: jnp.prod(x, axes, dtype=x.dtype),
    "max": jnp.max,
    "min": jnp.min,
    "or": jnp.bitwise_or.reduce,
    "and": jnp.bitwise_and.reduce,
    "xor": jnp.bitwise_xor.reduce,
}


def reduce_arrays(
    monoid: Monoid, shape: tuple[int, ...], axes: tuple[int, ...], *operands: Any
) -> list[Any]:
    """Reduce operands that broadcast to `shape`, and have its rank, over `axes`.

    What a user can write gets JAX's own form, which JAX can differentiate and the importer reads
    back. Any other monoid runs its own arithmetic, with the whole array as one tile.
    """
    match monoid:
        case BinaryReduction(operation=operation):
            return [_FOLDS[operation](jnp.broadcast_to(operands[0], shape), axes)]
        case ArgExtremum() if not axes:
            return [jnp.broadcast_to(operands[1], shape)]
        case ArgExtremum(operation=operation, index_dtype=index_dtype):
            find = jnp.argmax if operation == "max" else jnp.argmin
            return [find(jnp.broadcast_to(operands[0], shape), axes[0]).astype(index_dtype)]
        case Welford(dtype=dtype):
            x = jnp.broadcast_to(operands[0], shape).astype(widened(dtype))
            return [jnp.square(x - x.mean(axes, keepdims=True)).sum(axes).astype(dtype)]
        case Grouped():
            shares = monoid.share_operands(operands)
            return [x for member, own in shares for x in reduce_arrays(member, shape, axes, *own)]
    do, kept = _JaxAlgebra(shape), [1 if axis in axes else n for axis, n in enumerate(shape)]
    results = monoid.finish(do, monoid.absorb(do, operands, _EVERYWHERE, axes))
    return [jnp.broadcast_to(result, kept).squeeze(axes) for result in results]


@dataclass(frozen=True)
class _JaxAlgebra:
    """An `Algebra` on arrays that broadcast to `shape`. What is folded keeps unit axes."""

    shape: tuple[int, ...]

    def constant(self, value: Any, dtype: DType) -> Any:
        return np.asarray(value).astype(dtype)

    def compute(self, operation: str, *operands: Any) -> Any:
        if operation == "select" and operands[0] is _EVERYWHERE:
            return operands[1]
        return OPERATIONS[operation].jax(*jnp.broadcast_arrays(*operands))

    def convert(self, value: Any, dtype: DType) -> Any:
        return lax.convert_element_type(value, dtype)

    def fold(self, operation: str, value: Any, axes: Any) -> Any:
        return jnp.expand_dims(_FOLDS[operation](self._broadcast_along(value, axes), axes), axes)

    def contract(self, left: Any, right: Any, axes: Any, precision: str) -> Any:
        every, wide = list(range(len(self.shape))), widened(left.dtype)
        left, right = (self._broadcast_along(x, axes) for x in (left, right))
        kept = [axis for axis in every if axis not in axes]
        operands = left, every, right, every
        total = jnp.einsum(*operands, kept, precision=precision, preferred_element_type=wide)
        return jnp.expand_dims(total, axes)

    def _broadcast_along(self, value: Any, axes: Sequence[int]) -> Any:
        spanned = tuple(extent if axis in axes else 1 for axis, extent in enumerate(self.shape))
        return jnp.broadcast_to(value, np.broadcast_shapes(value.shape, spanned))
