"""The transpose of a linear fusion is the fusion of the transposed jaxpr."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src.interpreters import ad
from jax._src.util import weakref_lru_cache
from jax.extend.core import Jaxpr

from fusedsl_primitives.derived import bind_derived
from fusedsl_primitives.inlining import inline
from fusedsl_primitives.jaxprs import interleave, invert, keep
from fusedsl_primitives.primitive import Compiler, fusion_p


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Jaxpr, compiler: Compiler) -> Any:
    """Add to the accumulators among `args`, and return what the backward rules have logged."""
    linear = tuple(isinstance(arg, ad.GradAccum) for arg in args)
    operands, structure = jax.tree.flatten((keep(args, invert(linear)), list(cotangents)))
    # A cotangent may be weakly typed where its primal is not, and the reverse.
    avals = tuple(map(jax.typeof, operands))
    transposed, consts, results = _transpose_jaxpr(jaxpr, linear, structure, avals)
    backward = compiler.derived("backward", instead_of="tangent")
    pulled, logs = results.unflatten(bind_derived(backward, transposed, [*consts, *operands]))
    for accumulator, cotangent in zip(keep(args, linear), pulled, strict=True):
        accumulator.accum(cotangent)
    return logs


@weakref_lru_cache
def _transpose_jaxpr(
    jaxpr: Jaxpr, linear: tuple[bool, ...], structure: Any, avals: tuple[Any, ...]
) -> tuple[Jaxpr, list[Any], Any]:
    """Trace the backward pass, and give its constants and the tree of its cotangents and logs.

    A symbolic zero is a pytree without leaves, so it stays symbolic on the way in and out.
    """

    def pull(*operands: Any) -> Any:
        saved, cotangents = structure.unflatten(operands)
        sums = [ad.ValAccum(aval.to_ct_aval()) for aval in keep(jaxpr.in_avals, linear)]
        # `jax.linear_transpose` would split once more, and so repeat the effects of a checkpoint.
        inputs = interleave(linear, sums, saved)
        logs = ad.backward_pass3(jaxpr, True, (), inputs, cotangents)  # type: ignore[func-returns-value]
        return [each.freeze() for each in sums], logs

    traced, results = jax.make_jaxpr(pull, return_shape=True)(*avals)
    return *inline(traced), jax.tree.structure(results)


ad.fancy_transposes[fusion_p] = _transpose
