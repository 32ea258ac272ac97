"""Elementwise operations inside a Triton kernel: the GPU's rules, and those of Triton alone."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from fusedsl.backends.gpu import elementwise
from fusedsl.backends.gpu.arithmetic import as_unsigned, stage, width_of
from fusedsl.backends.gpu.elementwise import Rule, _direct, ptx, ptx_p
from fusedsl.ir.dtypes import I32, U32, DType
from fusedsl_primitives import bind, replay


def apply(
    operation: str, operands: Sequence[jax.Array], dtype: DType, interpret: bool
) -> jax.Array:
    """Trace `operation` on operands of one shape. `dtype` is the result's."""
    if operation in RULES:
        return RULES[operation]([stage(x) for x in operands], dtype, interpret)
    if interpret:
        return elementwise.apply(operation, operands, dtype, interpret=True)
    types = tuple(x.dtype for x in operands)
    rule = elementwise.trace_for_device(operation, types, dtype, operands[0].shape)
    return replay(rule.jaxpr, *operands, apply=_bind_with_assembly)[0]


def block_triton_rewrites(x: jax.Array) -> jax.Array:
    """Return `x`, by a move that Triton cannot see through and the assembler drops."""
    move = jax.make_jaxpr(lambda x: ptx("mov", x))(x)
    return replay(move.jaxpr, x, apply=_bind_with_assembly)[0]


def _bind_with_assembly(eqn: JaxprEqn, *operands: Any) -> list[jax.Array]:
    if eqn.primitive is not ptx_p:
        return bind(eqn, *operands)
    from jax.experimental.pallas import triton as plt  # newer versions of JAX lack it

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


def _words(x: jax.Array) -> list[jax.Array]:
    """Return the bits of `x` as int32, lowest first. Triton counts bits reliably in those only."""
    bits = as_unsigned(x)
    pieces = [bits, bits >> 32] if width_of(x) == 64 else [bits]
    return [piece.astype(U32).astype(I32) for piece in pieces]


def _population_count(x: jax.Array) -> jax.Array:
    first, *others = map(lax.population_count, _words(x))
    return sum(others, first).astype(x.dtype)


def _count_leading_zeros(x: jax.Array) -> jax.Array:
    counts = [lax.clz(word) for word in _words(x)]
    if width_of(x) < 64:
        return (counts[0] - (32 - width_of(x))).astype(x.dtype)
    low, high = counts
    return jnp.where(high == 32, high + low, high).astype(x.dtype)


RULES: dict[str, Rule] = {
    "population_count": _direct(_population_count),
    "clz": _direct(_count_leading_zeros),
}
