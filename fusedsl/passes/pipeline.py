"""The passes that every Fusion goes through before it is cut into kernels."""

from collections.abc import Callable, Sequence
from functools import partial

from fusedsl import limits, switches
from fusedsl.errors import FusionError
from fusedsl.faults import users_own
from fusedsl.ir.fusion import Fusion, Pass
from fusedsl.ir.verifier import verify
from fusedsl.passes.dots import use_dots
from fusedsl.passes.in_place import update_in_place
from fusedsl.passes.one_pass import hoist_factors, use_welford
from fusedsl.passes.picks import reduce_picks
from fusedsl.passes.rescale import rescale_sums
from fusedsl.passes.short_sums import unroll_short_sums
from fusedsl.passes.simplify import simplify


def optimize(fusion: Fusion, cache_bytes: int) -> Fusion:
    """A new Fusion."""
    passes: list[Callable[[Fusion], Fusion]] = [
        simplify,
        use_dots,
        unroll_short_sums,
        reduce_picks,
        simplify,
        partial(use_welford, cache_bytes=cache_bytes),
        partial(rescale_sums, cache_bytes=cache_bytes),
        partial(hoist_factors, cache_bytes=cache_bytes),
        simplify,
        update_in_place,
    ]
    return _after(passes, fusion)


def with_own_passes(fusion: Fusion, passes: Sequence[Pass]) -> Fusion:
    """Each of the user's passes sees the simplified form."""
    return _after([each for own in passes for each in (simplify, partial(_checked, own))], fusion)


def _after(passes: Sequence[Callable[[Fusion], Fusion]], fusion: Fusion) -> Fusion:
    if passes:
        limits.check_limit(len(fusion.exprs()), limits.FUSION_OPERATIONS, "operations in a fusion")
    for each in passes:
        fusion = each(fusion)
        if switches.is_on(switches.PROVE):
            verify(fusion)
    return fusion


@users_own()
def _checked(own: Pass, fusion: Fusion) -> Fusion:
    """A kernel made from a malformed Fusion could read outside its buffers."""
    name, before = getattr(own, "__name__", type(own).__name__), _signature(fusion)
    result = own(fusion)
    result = fusion if result is None else result
    if not isinstance(result, Fusion):
        raise FusionError(f"the pass {name} gave {type(result).__name__}, not a Fusion or None")
    try:
        verify(result)
    except FusionError as error:
        raise FusionError(f"after the pass {name}, {error}") from None
    if _signature(result) != before:
        raise FusionError(f"the pass {name} changed the types of the inputs or the outputs")
    return result


def _signature(fusion: Fusion) -> object:
    return [[tensor.type for tensor in end] for end in (fusion.inputs, fusion.outputs)]
