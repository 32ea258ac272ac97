"""Applies the GPU's elementwise rules inside a Triton kernel."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import triton as plt
from jax.extend.core import JaxprEqn

from fusedsl.backends.gpu import elementwise
from fusedsl.backends.gpu.ptx import ptx, ptx_p
from fusedsl.ir.dtypes import DType
from fusedsl_primitives import bind, replay


def apply(
    operation: str, operands: Sequence[jax.Array], dtype: DType, interpret: bool
) -> jax.Array:
    """Traces `operation` on operands of one shape. `dtype` is the result's."""
    if interpret:
        return elementwise.apply(operation, operands, dtype, interpret=True)
    types = tuple(x.dtype for x in operands)
    rule = elementwise.trace_for_device(operation, types, dtype, operands[0].shape)
    return replay(rule.jaxpr, *operands, apply=_bind_with_assembly)[0]


def sealed(x: jax.Array) -> jax.Array:
    """Returns `x`, by a move that Triton cannot see through and the assembler drops."""
    move = jax.make_jaxpr(lambda x: ptx("mov", x))(x)
    return replay(move.jaxpr, x, apply=_bind_with_assembly)[0]


def _bind_with_assembly(eqn: JaxprEqn, *operands: Any) -> list[jax.Array]:
    if eqn.primitive is not ptx_p:
        return bind(eqn, *operands)
    aval: Any = eqn.outvars[0].aval
    # Triton's inline assembly returns tensors only, and Triton cannot reshape one to a scalar.
    [result] = plt.elementwise_inline_asm(
        eqn.params["text"],
        args=operands if aval.shape else [lax.full((1,), x, aval.dtype) for x in operands],
        constraints=eqn.params["constraints"],
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(aval.shape or (1,), aval.dtype)],
    )
    return [result if aval.shape else result.max()]
