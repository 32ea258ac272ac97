"""What runs in place of a part of a Fusion that met an internal error, or that was declined.

That is XLA, except where the two halves of a gradient both compute some value. They compare it for
equality, as in the gradient of `max`, and XLA rounds differently from the other half's kernels.
"""

from collections.abc import Sequence

from jax import lax

from fusedsl.backends.xla.evaluate import run_by_xla
from fusedsl.compiler import make_kernels
from fusedsl.driver.recovery.padding import Run, compile_padded
from fusedsl.errors import DeclinedError, Refusal
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.edit.cloner import extract, rewrite
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.matmul import is_recomputed
from fusedsl.ir.nodes import ElementwiseOp, FullOp, GlueOp, OpaqueOp, ReductionOp, is_view
from fusedsl.ir.tensor import TensorView, before_broadcasts, define, redefine
from fusedsl.ir.views import Broadcast
from fusedsl.program.calls import XlaFallback
from fusedsl.program.job import Job
from fusedsl.program.program import Program
from fusedsl_primitives import fence

_EXACT = frozenset({"abs", "bitcast", "max", "min", "neg", "select"})  # operations on floats


def fallback_for(fusion: Fusion, refusal: Refusal, is_declined: bool, job: Job) -> XlaFallback:
    """Return what runs `fusion` after an internal error, or after the back end has declined it."""
    if not job.needs_bitwise_match or (is_declined and not any(map(_rounds, fusion.exprs()))):
        return XlaFallback(fusion, refusal, run_by_xla(fusion))
    reason = f"{refusal.reason}. For a gradient's sake, it runs as one kernel an operation"
    reason += " that rounds" if is_declined else ""
    run = _compile_one_by_one(fusion, is_declined, job)
    return XlaFallback(fusion, Refusal(reason, refusal.remedy), run)


def _compile_one_by_one(fusion: Fusion, only_rounding: bool, job: Job) -> Program:
    """Compile each operation as a kernel of its own.

    An operation that fails even alone fails in the other half too, so XLA may have it.
    One that is declined alone may be so for its shape, so it is tried again with padding.
    With `only_rounding`, XLA gets the exact operations, and may merge them.
    """
    name = f"{fusion.name}_alone"
    unguarded = Job(job.name, job.backend, builds_at_once=True)

    def compile_alone(alone: Fusion) -> Program:
        return Program(make_kernels(alone, unguarded))

    def call_alone(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        # The broadcasts of a matmul are far too large to store.
        if isinstance(expr, OpaqueOp | FullOp) or is_view(expr, Broadcast):
            return redefine(expr, operands)
        sources = (map(before_broadcasts, tensors) for tensors in (expr.inputs, operands))
        pairs = zip(*sources, strict=True)
        stored = {old: new for old, new in pairs if not isinstance(old.definition, FullOp)}
        alone, types = extract(name, list(stored), expr.outputs), tuple(expr.result_types())
        inputs: Sequence[TensorView] = list(stored.values())
        try:
            run = run_by_xla(alone) if only_rounding and not _rounds(expr) else compile_alone(alone)
        except Exception as error:
            run = run_by_xla(alone)
            if isinstance(error, DeclinedError) and _can_be_padded(expr):
                try:
                    run, inputs = compile_padded(expr, name, compile_alone), operands
                except DeclinedError:
                    run = _with_fence(run)
        return define(GlueOp(tuple(inputs), expr.label, run, types))

    return Program(rewrite(fusion, call_alone))


def _rounds(expr: Expr) -> bool:
    """Tell whether XLA might give `expr` other bits than a kernel does."""
    is_arithmetic = isinstance(expr, ElementwiseOp | ReductionOp) and expr.label not in _EXACT
    return is_arithmetic and any(result.dtype in FLOATS for result in expr.outputs)


def _can_be_padded(expr: Expr) -> bool:
    """Tell whether `expr` can be padded. A backward pass rematerializes only such operations."""
    return is_recomputed(expr) or (isinstance(expr, ElementwiseOp) and _rounds(expr))


def _with_fence(run: Run) -> Run:
    """Keep XLA from merging `run` with its readers, which would change how it is rounded."""
    return lambda *operands: fence(*lax.optimization_barrier(run(*operands)))
