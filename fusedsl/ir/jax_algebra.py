"""Runs a monoid's reduction on JAX arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fusedsl.ir.dtypes import DType, widened
from fusedsl.ir.monoids import ArgExtremum, BinaryReduction, Grouped, Monoid, Welford
from fusedsl.ir.operations import OPERATIONS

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
