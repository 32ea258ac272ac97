"""From a Fusion back to JAX operations, one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from fusedsl.errors import FusionError
from fusedsl.ir.base import Expr
from fusedsl.ir.extent import Scalar, Shape, product, value_of
from fusedsl.ir.fusion import Fusion, describe
from fusedsl.ir.nodes import ElementwiseOp, ExtentOp, FullOp, IotaOp, OpaqueOp, ReductionOp, ViewOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.views import Broadcast, Reshape

Bound = dict[Scalar, int]


def as_function(fusion: Fusion) -> Callable[..., Any]:
    """What `fusion` computes now, as a JAX function. Several results come as a tuple."""
    if not fusion.outputs:
        raise FusionError(f"{fusion.name} has no output: call fusion.output(...)")
    frozen = Fusion(fusion.name)  # statements never change, so holding on to these is enough
    frozen.inputs, frozen.outputs = list(fusion.inputs), list(fusion.outputs)

    def function(*args: Any) -> Any:
        arrays = _checked_arguments(frozen, args)
        apply = partial(_apply_checked, bound=_bind_extents(frozen, arrays))
        results = evaluate(frozen, arrays, apply)
        return results[0] if len(results) == 1 else tuple(results)

    function.__name__ = function.__qualname__ = fusion.name
    return function


def _checked_arguments(fusion: Fusion, args: Sequence[Any]) -> list[Any]:
    if len(args) != len(fusion.inputs):
        raise FusionError(f"{fusion.name} takes {len(fusion.inputs)} arguments, not {len(args)}")
    arrays = []
    for number, (tensor, arg) in enumerate(zip(fusion.inputs, args, strict=True)):
        if (
            isinstance(arg, bool | int | float)
            and jnp.result_type(arg, tensor.dtype) == tensor.dtype
        ):
            arg = jnp.asarray(arg, tensor.dtype)
        if getattr(arg, "dtype", None) != tensor.dtype or arg.ndim != tensor.ndim:
            given = f"{arg.dtype}{list(arg.shape)}" if hasattr(arg, "dtype") else type(arg).__name__
            raise FusionError(
                f"argument {number} of {fusion.name} is {given}, not {tensor.signature}"
            )
        arrays.append(arg)
    return arrays


def _bind_extents(fusion: Fusion, args: Sequence[Any]) -> Bound:
    bound: Bound = {}
    for number, (tensor, arg) in enumerate(zip(fusion.inputs, args, strict=True)):
        for extent, size in zip(tensor.shape, arg.shape, strict=True):
            if isinstance(extent, Scalar) and extent.formula is None:
                bound.setdefault(extent, size)
        if (expected := _sizes(tensor.shape, bound)) != arg.shape:
            raise FusionError(
                f"argument {number} of {fusion.name} has shape {arg.shape}, not {expected}"
            )
    return bound


def _sizes(shape: Shape, bound: Bound) -> tuple[int, ...]:
    return tuple(value_of(extent, bound) for extent in shape)


def _apply(expr: Expr, operands: list[Any], bound: Bound) -> list[Any]:
    match expr:
        case FullOp(literal=literal, shape=shape):
            return [lax.full(_sizes(shape, bound), literal.array)]
        case ExtentOp(extent=extent, shape=shape, dtype=dtype):
            return [lax.full(_sizes(shape, bound), value_of(extent, bound), dtype)]
        case IotaOp(shape=shape, axis=axis, dtype=dtype):
            return [lax.broadcasted_iota(dtype, _sizes(shape, bound), axis)]
        case ElementwiseOp(operation=operation, dtype=dtype):
            row = OPERATIONS[operation]
            return [row.jax(*operands, *([dtype] if row.result == "given" else []))]
        case ViewOp():
            return [_view(expr, operands, bound)]
        case ReductionOp(monoid=monoid, axes=axes):
            return monoid.evaluate(operands, axes)
        case OpaqueOp(run=run):
            return run(*operands)
    raise NotImplementedError(type(expr))


def _view(expr: ViewOp, operands: list[Any], bound: Bound) -> Any:
    shapes = {
        name: _sizes(value, bound)
        for name, value in vars(expr.view).items()
        if isinstance(value, tuple) and any(isinstance(n, Scalar) for n in value)
    }
    view: Any = replace(expr.view, **shapes)  # type: ignore[type-var]
    if isinstance(view, Broadcast):  # JAX would also stretch a symbolic extent that is one
        for declared, size, axis in zip(
            expr.inputs[0].shape, operands[0].shape, view.axes, strict=True
        ):
            if declared != 1 and size != view.shape[axis]:
                raise ValueError(f"the extents {size} and {view.shape[axis]} must be equal")
    # Some versions of JAX leave this to the compiler's verifier.
    if isinstance(view, Reshape) and product(view.shape) != operands[0].size:
        raise ValueError(f"cannot reshape {operands[0].shape} to {view.shape}")
    return view.evaluate(*operands)


def _apply_checked(expr: Expr, operands: list[Any], bound: Bound) -> list[Any]:
    """Only now can symbolic extents turn out to disagree."""
    try:
        return _apply(expr, operands, bound)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise FusionError(f"{describe(expr.location)}: {expr.label}: {error}") from None


def evaluate(
    fusion: Fusion, args: Sequence[Any], apply: Callable[..., list[Any]] | None = None
) -> list[Any]:
    apply = apply or partial(_apply, bound={})
    values = dict(zip(fusion.inputs, args, strict=True))
    for expr in fusion.exprs():
        results = apply(expr, [values[operand] for operand in expr.inputs])
        values.update(zip(expr.outputs, results, strict=True))
    return [values[tensor] for tensor in fusion.outputs]
