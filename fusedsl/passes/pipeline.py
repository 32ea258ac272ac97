"""The passes that every Fusion goes through before it is cut into kernels."""

from collections.abc import Callable, Sequence
from functools import partial

from fusedsl.errors import FusionError
from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.edit.cloner import rewrite
from fusedsl.ir.fusion import Expr, Fusion, Pass
from fusedsl.ir.printing import to_text
from fusedsl.ir.tensor import TensorView, define, redefine
from fusedsl.ir.verifier import verify
from fusedsl.machine.facts import Target
from fusedsl.passes.algebra import ExpandSmallPowers
from fusedsl.passes.hoist_factors import HoistFactors
from fusedsl.passes.in_place import update_in_place
from fusedsl.passes.matmul.gather_to_reduce import ReducePicks
from fusedsl.passes.matmul.recognize import UseDots
from fusedsl.passes.mutator import skipping_bodies_of
from fusedsl.passes.online.rewrite import make_online
from fusedsl.passes.short_sums import UnrollShortSums
from fusedsl.passes.simplify import simplify
from fusedsl.passes.welford import UseWelford
from fusedsl.support import limits
from fusedsl.support.faults import users_own
from fusedsl.support.passes import run_passes


def optimize(fusion: Fusion, target: Target) -> Fusion:
    """Run the built-in passes, and return a new Fusion."""
    cache_bytes = target.fast_memory
    passes: list[Callable[[Fusion], Fusion]] = [
        simplify,
        UseDots(),
        UnrollShortSums(),
        ReducePicks(),
        simplify,
        UseWelford(cache_bytes),
        partial(make_online, cache_bytes=cache_bytes),
        HoistFactors(cache_bytes),
        ExpandSmallPowers(),
        simplify,
        update_in_place,
    ]
    return _run(passes, fusion)


def run_user_passes(fusion: Fusion, passes: Sequence[Pass]) -> Fusion:
    """Run the user's passes, each on the simplified form."""
    checked = [each for own in passes for each in (simplify, partial(run_user_pass, own))]
    return _run(checked, fusion) if passes else fusion


def _run(passes: Sequence[Callable[[Fusion], Fusion]], fusion: Fusion) -> Fusion:
    limits.check_limit(len(fusion.exprs()), limits.FUSION_OPERATIONS, "operations in a fusion")
    run = partial(run_passes, verify=verify, show=to_text, in_place=True)
    return run(fusion, passes, name=fusion.name, made_by="import")


def run_user_pass(own: Pass, fusion: Fusion) -> Fusion:
    """Run a pass once on each body of a loop or a branch, innermost first, and then on `fusion`."""

    def in_bodies(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        if not isinstance(expr, RegionOp):
            return redefine(expr, operands)
        # The pass gets a copy, which it may change. It may keep its result, so that is copied too.
        bodies = [rewrite(run_user_pass(own, rewrite(body))) for body in expr.bodies]
        return define(expr.with_bodies(bodies, operands))

    if fusion.container.of(RegionOp):
        fusion = rewrite(fusion, in_bodies)
    with skipping_bodies_of(fusion):
        return _run_and_verify(own, fusion)


@users_own()
def _run_and_verify(own: Pass, fusion: Fusion) -> Fusion:
    """Run a pass and verify its result, or a kernel could read outside its buffers."""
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
