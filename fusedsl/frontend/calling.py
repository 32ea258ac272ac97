"""The signature of a Fusion that was built by hand, which checks and orders a call's arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fusedsl.errors import FusionError
from fusedsl.frontend.random import is_default_key
from fusedsl.ir.control_flow import nested_exprs
from fusedsl.ir.edit.cloner import Copier
from fusedsl.ir.extent import kind_of
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.tensor import TensorView, scalar_inputs
from fusedsl.ir.verifier import verify
from fusedsl.ops.creation import check_fits


def verified_copy(fusion: Fusion) -> Fusion:
    """Return a verified copy to call, which later changes to `fusion` do not affect."""
    if not fusion.outputs:
        raise FusionError(f"{fusion.name} has no output: call fusion.output(...)")
    verify(fusion)
    return Copier(fusion).copy_all()


def with_signature_of(
    fusion: Fusion, run: Callable[[list[Any], list[Any]], Sequence[Any]]
) -> Callable[..., Any]:
    """Return a function that is called like `fusion`. Several results come as a tuple.

    `run` gets the arguments in order, once as they were given and once as arrays.
    """

    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = _order_arguments(fusion, args, kwargs)
        results = run(arguments, _as_arrays(fusion, arguments))
        return results[0] if len(results) == 1 else tuple(results)

    function.__name__ = function.__qualname__ = fusion.name
    return function


def _order_arguments(fusion: Fusion, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return one argument for each input. Scalars may be given by name; keys become their data."""
    inputs = {scalar.name: tensor for tensor, scalar in scalar_inputs(fusion).items()}
    for keyword in kwargs.keys() - inputs.keys():
        raise FusionError(f"{fusion.name} has no scalar input named {keyword!r}")
    if (count := len(args) + len(kwargs)) != len(fusion.inputs):
        raise FusionError(f"{fusion.name} takes {len(fusion.inputs)} arguments, not {count}")
    named, rest = {inputs[keyword]: value for keyword, value in kwargs.items()}, iter(args)
    ordered = [named[tensor] if tensor in named else next(rest) for tensor in fusion.inputs]
    return [
        jax.random.key_data(x) if is_default_key(getattr(x, "dtype", None)) else x for x in ordered
    ]


def _as_arrays(fusion: Fusion, arguments: Sequence[Any]) -> list[Any]:
    """Return the arguments as arrays. Each must have the dtype and the rank of its input."""
    made = (x for expr in nested_exprs(fusion.container.of(Expr)) for x in expr.outputs)
    for dtype in {tensor.dtype for tensor in (*fusion.inputs, *made)}:
        if jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype:
            raise FusionError(f"{fusion.name} computes in {dtype}, which needs jax_enable_x64")
    scalars, arrays = scalar_inputs(fusion), []
    for number, (tensor, given) in enumerate(zip(fusion.inputs, arguments, strict=True)):
        array = _promote_argument(given, tensor, is_scalar=tensor in scalars)
        if getattr(array, "dtype", None) != tensor.dtype or array.ndim != tensor.ndim:
            is_array = hasattr(given, "dtype")
            found = f"{given.dtype}{list(given.shape)}" if is_array else type(given).__name__
            raise FusionError(
                f"argument {number} of {fusion.name} is {found}, not {tensor.signature}"
            )
        arrays.append(array)
    return arrays


def _promote_argument(given: Any, tensor: TensorView, is_scalar: bool) -> Any:
    """Convert a Python number, or an array for a scalar input, if it promotes to that dtype."""
    is_array = hasattr(given, "dtype")
    adapts = is_scalar if is_array else kind_of(given) is not None
    if adapts and jnp.result_type(given, tensor.dtype) == tensor.dtype:
        check_fits(given, tensor.dtype)
        return jnp.asarray(given, tensor.dtype)
    return given
