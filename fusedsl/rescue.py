"""What runs in place of a part of a Fusion that met an internal error, or that was declined.

That is XLA, except where the two halves of a gradient both compute some value. They compare it for
equality, as in the gradient of `max`, and XLA rounds differently from the other half's kernels.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import TypeGuard

from jax import lax

from fusedsl.backends.registry import Backend
from fusedsl.errors import DeclinedError, Refusal
from fusedsl.faults import Faults
from fusedsl.frontend.unfused import run_by_xla
from fusedsl.generate import Generator, StandIn, generate_kernels
from fusedsl.ir.base import Expr
from fusedsl.ir.cloner import Cloner, extract, rewrite
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.fusion import Fusion, FusionGuard, Location, located_at
from fusedsl.ir.nodes import ElementwiseOp, FullOp, OpaqueOp, ReductionOp, ViewOp
from fusedsl.ir.products import is_recomputed
from fusedsl.ir.tensor import TensorView, define, redefine
from fusedsl.ir.views import Broadcast
from fusedsl.padding import Run, compile_padded
from fusedsl.program import Program
from fusedsl_primitives import fence

_EXACT = frozenset({"abs", "bitcast", "max", "min", "neg", "select"})  # operations on floats


@dataclass(frozen=True)
class Rescue:
    faults: Faults
    backend: Backend
    keeps_bits: bool  # that kernels would have given
    strict_lines: Set[Location] = frozenset()  # of strict functions inside one that is not

    def stand_in(self, fusion: Fusion, error: Exception) -> StandIn:
        if any(expr.location in self.strict_lines for expr in fusion.exprs()):
            replace(self.faults, strict=True).reason_for(error)  # which raises
        refusal = self.faults.reason_for(error)
        is_declined = isinstance(error, DeclinedError)
        if not self.keeps_bits or (is_declined and not any(map(_rounds, fusion.exprs()))):
            return StandIn(fusion, refusal, run_by_xla(fusion))
        reason = f"{refusal.reason}. For a gradient's sake, it runs as one kernel an operation"
        reason += " that rounds" if is_declined else ""
        run = self._one_by_one(fusion, only_rounding=is_declined)
        return StandIn(fusion, Refusal(reason, refusal.remedy), run)

    def if_declined(self, fusion: Fusion, error: Exception) -> StandIn:
        """Stands in for a kernel that no back end takes, and raises any other error."""
        if not isinstance(error, DeclinedError):
            raise error
        return self.stand_in(fusion, error)

    def of_all(self, fusion: Fusion, error: Exception) -> Fusion:
        """`fusion` as one call."""
        _, refusal, run = self.stand_in(fusion, error)
        cloner, types = Cloner(fusion.name, fusion.inputs), tuple(x.type for x in fusion.outputs)
        call = OpaqueOp(tuple(cloner.fusion.inputs), fusion.name, refusal, run, types)
        cloner.fusion.effects.append(call)
        start = next((x.location for x in fusion.exprs()), None)
        with FusionGuard(cloner.fusion), located_at(start):
            cloner.fusion.outputs += define(call)
        return cloner.fusion

    def _one_by_one(self, fusion: Fusion, only_rounding: bool) -> Program:
        """An operation that fails even alone fails in the other half too, so XLA may have it.

        One that is declined alone may be so for its shape, so it is tried again with padding.
        With `only_rounding`, XLA gets the exact operations, and may merge them.
        """
        name = f"{fusion.name}_alone"
        generator = Generator(replace(self.backend, builds_at_once=True), fusion)

        def compiled(alone: Fusion) -> Program:
            return Program(generate_kernels(alone, generator))

        def called(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
            if isinstance(expr, OpaqueOp | FullOp) or _is_free(expr):
                return redefine(expr, operands)
            pairs = zip(map(_stored, expr.inputs), map(_stored, operands), strict=True)
            stored = {old: new for old, new in pairs if not isinstance(old.definition, FullOp)}
            alone, types = extract(name, list(stored), expr.outputs), tuple(expr.result_types())
            inputs: Sequence[TensorView] = list(stored.values())
            try:
                run = run_by_xla(alone) if only_rounding and not _rounds(expr) else compiled(alone)
            except Exception as error:
                run = run_by_xla(alone)
                if isinstance(error, DeclinedError) and _can_be_padded(expr):
                    try:
                        run, inputs = compile_padded(expr, name, compiled), operands
                    except DeclinedError:
                        run = _apart(run)
            return define(OpaqueOp(tuple(inputs), expr.label, None, run, types))

        return Program(rewrite(fusion, called))


def _rounds(expr: Expr) -> bool:
    """Tells whether XLA might give `expr` other bits than a kernel does."""
    is_arithmetic = isinstance(expr, ElementwiseOp | ReductionOp) and expr.label not in _EXACT
    return is_arithmetic and any(result.dtype in FLOATS for result in expr.outputs)


def _can_be_padded(expr: Expr) -> bool:
    """These are also the kinds of operation that a backward pass computes again."""
    return is_recomputed(expr) or (isinstance(expr, ElementwiseOp) and _rounds(expr))


def _apart(run: Run) -> Run:
    """Keeps XLA from merging `run` with its readers, which would change how it is rounded."""
    return lambda *operands: fence(*lax.optimization_barrier(run(*operands)))


def _is_free(expr: Expr | None) -> TypeGuard[ViewOp]:
    """The terms of a product are broadcasts, and far too many to store."""
    return isinstance(expr, ViewOp) and isinstance(expr.view, Broadcast)


def _stored(tensor: TensorView) -> TensorView:
    while _is_free(tensor.definition):
        [tensor] = tensor.definition.inputs
    return tensor
