"""`vmap` of a fusion is the fusion of the batched jaxpr."""

from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import batching
from jax._src.util import weakref_lru_cache
from jax.extend.core import Jaxpr

from fusedsl_primitives.derived import bind_derived
from fusedsl_primitives.inlining import inline
from fusedsl_primitives.jaxprs import close
from fusedsl_primitives.primitive import Compiler, bind_fusion, fusion_p

Axes = tuple[int | None, ...]


def _batch(
    axis: batching.AxisData, args: Sequence[Any], in_axes: Axes, *, jaxpr: Jaxpr, compiler: Compiler
) -> tuple[list[Any], Axes]:
    # A collective over the mapped axis shows as an effect, and needs batching even if no input is.
    if all(position is None for position in in_axes) and not jaxpr.effects:
        return bind_fusion(compiler, jaxpr, args), (None,) * len(jaxpr.outvars)
    batched, consts, out_axes = _batch_jaxpr(jaxpr, axis, tuple(in_axes))
    derived = compiler.derived("batched")
    return bind_derived(derived, batched, [*consts, *args]), out_axes


@weakref_lru_cache
def _batch_jaxpr(
    jaxpr: Jaxpr, axis: batching.AxisData, in_axes: Axes
) -> tuple[Jaxpr, list[Any], Axes]:
    batched, out_axes = batching.batch_jaxpr2(close(jaxpr), axis, in_axes)
    return *inline(batched), tuple(out_axes)


batching.fancy_primitive_batchers[fusion_p] = _batch
