"""Runs a case, and says whether the compiler kept its promise."""

import functools
import random
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from fusedsl import FusionError, fuse
from fusedsl.api import methods  # noqa: F401  (the importer needs the operators on tensors)
from fusedsl.checking import reference
from fusedsl.checking.estimates import (
    Estimate,
    difference,
    exactly,
    same_bits,
    within,
)
from fusedsl.checking.host_ops import HostOp, map_in_chunks
from fusedsl.errors import InternalError
from fusedsl.frontend.importer import import_jaxpr, regions_in
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.nodes import OpaqueOp, XlaOp
from fusedsl_primitives import bind, flat_bodies
from fusedsl_primitives.inlining import flatten_to_operands
from fuzz.cases import Case, Input
from fuzz.gpus import Launch, gpu_of, options_for, refusing_slow_kernels
from fuzz.machines import machine_of, shard_randomly
from fuzz.reach import parts_reached, watching_loops
from fuzz.schedules import SCHEDULES
from fuzz.transforms import transformed
from tests.simulator import Fault, Unsupported

# A case that did not run to the end counts for nothing.
PASSED, REFUSED, INVALID = "passed", "refused", "invalid"
TRIVIAL = "trivial"  # it is right, but leaves a GPU nothing to compute
WRONG, RAISED, CRASHED = FAILURES = "wrong", "raised", "crashed"

SCHEDULES_TRIED = 3
NEXT_TO_ZERO = 1e-30  # a zero with this error is checked, but for its sign and for flushing
RUNS = 8  # of a program on the real threads, since a race shows only in some


class Verdict(NamedTuple):
    outcome: str
    detail: str = ""
    checked: float = 0.0  # the share of the results' elements that had to be exact or close
    cause: str = ""  # equal for failures that are likely the same
    by_hand: bool = False  # it ran under a random schedule, which was legal
    reached: frozenset[str] = (
        frozenset()
    )  # parts of Mosaic GPU, and loops' strategies: see `fuzz.reach`
    needs_xla: bool = False  # its kernels ran beside an operation that no back end takes


class RefusedError(Exception):
    """The compiler refused the case, for a reason that the manual gives."""


class _WrongError(Exception):
    """A wrong result that shows before the program's results are compared."""


def judge(case: Case) -> Verdict:
    with _x64_in_all_threads(case.x64), warnings.catch_warnings(action="error"):
        try:
            plain, inputs = transformed(case.function(), case.inputs, case.transforms)
            args = [given.draw() for given in inputs]
            # Without jit, a gradient's terms are added as `fuse` adds them, but loops are unrolled.
            # A gradient inside comes to `fuse` with its terms grouped by the inner jits already.
            with jax.disable_jit(not (case.has_loops or case.is_inside)):
                jaxpr, consts = flatten_to_operands(jax.make_jaxpr(plain)(*args))
        except Exception as error:
            return Verdict(INVALID, f"JAX refuses it: {type(error).__name__}")
        placed = _shard_arguments(case, inputs, args)
        try:
            needs_xla = (case.backend != "cpu" or case.has_loops) and _needs_xla(jaxpr)
            if needs_xla:  # its other operations are still worth the try
                case = replace(case, strict=False, schedule=None)
            with machine_of(case), gpu_of(case) as launches, watching_loops() as loops:
                by_hand = _run_by_hand(case, jaxpr, [*consts, *placed], launches)
                results = _run_fused(case, placed) if by_hand is None else by_hand
        except RefusedError as refusal:
            return Verdict(REFUSED, str(refusal))
        except _WrongError as error:
            return Verdict(WRONG, str(error))
        except Exception as error:
            is_xlas_fault = _xla_fails_alone(error, plain, placed)
            return Verdict(INVALID, str(error)) if is_xlas_fault else _verdict_for_error(error)
        try:
            expected = _estimate(case, jaxpr, [*consts, *args])
            verdict = _compare(results, expected)
            is_derived = any("grad" in name or name == "jvp" for name in case.transforms)
            is_regrouped = is_derived and (case.has_loops or case.has_recurrences)
            if verdict.outcome == WRONG and is_regrouped and not case.is_inside:
                verdict = _compare_as_derived(case, results, jaxpr, consts, args)
            elif verdict.outcome == WRONG and case.transforms and (case.before or case.after):
                verdict = _compare(results, _estimate_with_a_call(case, args))
            if verdict.outcome == WRONG and case.sharded and not case.strict:
                with jax.disable_jit(not case.has_loops):
                    sharded = _to_numpy(plain(*placed))
                verdict = _compare(
                    results, list(map(_allow_sharded_result, expected, sharded, results))
                )
        except _WrongError as error:
            return Verdict(WRONG, str(error))
        except jax.errors.JaxRuntimeError as error:
            return Verdict(INVALID, f"XLA refuses it: {error}")
        if verdict.outcome == PASSED and case.backend != "cpu" and not launches:
            return Verdict(TRIVIAL) if case.strict else Verdict(REFUSED, "XLA has run all of it")
        reached = parts_reached(launches) | loops
        return verdict._replace(by_hand=by_hand is not None, reached=reached, needs_xla=needs_xla)


def compile_plainly(case: Case) -> None:
    """Compile `case` with no fusion, to see whether the process survives that."""
    with _x64_in_all_threads(case.x64), suppress(Exception):
        plain, inputs = transformed(case.function(), case.inputs, case.transforms)
        jax.jit(plain).lower(
            *_shard_arguments(case, inputs, [given.draw() for given in inputs])
        ).compile()


def _shard_arguments(case: Case, inputs: Sequence[Input], args: list[Any]) -> list[Any]:
    return list(map(shard_randomly, args, (x.seed for x in inputs))) if case.sharded else args


@contextmanager
def _x64_in_all_threads(is_on: bool) -> Iterator[None]:
    """Set x64 globally: `jax.enable_x64` may not reach the callbacks of guarded kernels."""
    before = jax.enable_x64.value
    jax.config.update("jax_enable_x64", is_on)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


def _xla_fails_alone(error: Exception, plain: Callable[..., Any], args: list[Any]) -> bool:
    """Tell whether XLA cannot compile the plain program either."""
    if isinstance(error, jax.errors.JaxRuntimeError):
        try:
            jax.jit(plain).lower(*args).compile()
        except jax.errors.JaxRuntimeError as own:
            return str(own).split()[:3] == str(error).split()[:3]
    return False


def _verdict_for_error(error: BaseException) -> Verdict:
    while isinstance(error, InternalError) or type(error).__name__.startswith("JaxStackTrace"):
        error = error.__cause__ or error.__context__ or AssertionError(error)
    if isinstance(error, Fault | Unsupported):
        return Verdict(RAISED, f"on the simulator: {error}", cause=type(error).__name__)
    frames = [x for x in traceback.extract_tb(error.__traceback__) if "fusedsl" in x.filename]
    cause = f"{type(error).__name__} in {frames[-1].name if frames else 'JAX'}"
    return Verdict(
        RAISED, "".join(traceback.format_exception(error, limit=-4, chain=False)), cause=cause
    )


def _compare(results: Sequence[Any], expected: Sequence[Estimate | None]) -> Verdict:
    shares: list[Any] = []
    for number, (result, estimate) in enumerate(zip(results, expected, strict=True)):
        if estimate is None:  # a rounding could turn a branch, or end a loop
            shares.append(0.0)
            continue
        if text := difference(result, estimate):
            return Verdict(WRONG, f"result {number}: {text}")
        with np.errstate(all="ignore"):
            size = np.nan_to_num(np.abs(estimate.value.astype(np.float64)), posinf=0)
        shares.append(np.mean(estimate.error <= size / 8 + NEXT_TO_ZERO) if result.size else 1.0)
    return Verdict(PASSED, checked=float(np.mean(shares)) if shares else 0.0)


def _fuse_on(function: Any, backend: str, strict: bool = True) -> Callable[..., Any]:
    return fuse(function, strict=strict, **options_for(backend))


def _needs_xla(jaxpr: Jaxpr) -> bool:
    """Tell whether an operation has no kernel, in a flat jaxpr or in a body at any depth."""
    bodies = (body.jaxpr for n in regions_in(jaxpr) for body in flat_bodies(jaxpr.eqns[n]))
    exprs = import_jaxpr(jaxpr, "program").fusion.exprs()
    loops = ("scan", "while", "cond")
    is_needed = any(isinstance(x, XlaOp) and x.label not in loops for x in exprs)
    return is_needed or any(map(_needs_xla, bodies))


def _run_by_hand(
    case: Case, jaxpr: Jaxpr, args: list[Any], launches: list[Launch]
) -> list[np.ndarray] | None:
    """Run under a random schedule. Return None if the case has none, or only illegal ones."""
    if case.has_loops:
        return None
    fusion = import_jaxpr(jaxpr, "program").fusion
    if case.strict and any(isinstance(x, XlaOp) for x in fusion.exprs()):
        raise RefusedError("an operation has no kernel")
    is_callable = fusion.outputs and not any(isinstance(x, OpaqueOp) for x in fusion.exprs())
    if not (case.schedule and case.schedule[0] in SCHEDULES and is_callable):
        return None
    kind, seed = case.schedule
    draw = random.Random(seed)
    for _ in range(SCHEDULES_TRIED):
        try:
            scheduled = SCHEDULES[kind](fusion.copy(), draw, options_for(case.backend)["backend"])
            with refusing_slow_kernels():
                return _to_numpy(_fuse_on(scheduled, case.backend)(*args))
        except InternalError:
            raise
        except FusionError:
            launches.clear()
    return None


def _fused_program(case: Case) -> Callable[..., Any]:
    options = functools.partial(_fuse_on, backend=case.backend, strict=case.strict)
    wrap: Callable[..., Any] = fuse if case.defaults else options
    program = case.function() if case.is_inside else case.function(wrap)
    program = transformed(program, case.inputs, case.transforms)[0]
    return wrap(program) if case.is_inside else program


def _run_fused(case: Case, args: list[Any]) -> list[np.ndarray]:
    run = _jit_with_donation(case, _fused_program(case))
    has_real_threads = not (case.guarded or options_for(case.backend)["interpret"])
    return _run_repeatedly(run, args, RUNS if has_real_threads else 1)


def _jit_with_donation(case: Case, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` under a `jax.jit` that uses up copies of the case's donated inputs."""
    places = [n for n, given in enumerate(case.inputs) if given.name in case.donated]
    jitted = jax.jit(function, donate_argnums=places)

    def run(*args: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            return jitted(*(jnp.array(x) if n in places else x for n, x in enumerate(args)))

    return run


def _run_repeatedly(run: Callable[..., Any], args: list[Any], count: int) -> list[np.ndarray]:
    """Return the results, which must be the same in each of `count` calls."""
    first = _to_numpy(run(*args))
    for _ in range(count - 1):
        for number, (a, b) in enumerate(zip(first, _to_numpy(run(*args)), strict=True)):
            if a.tobytes() != b.tobytes():
                raise _WrongError(f"result {number} changes from call to call")
    return first


def _to_numpy(results: Any) -> list[np.ndarray]:
    return [np.asarray(result) for result in jax.tree.leaves(results)]


def _estimate(
    case: Case, jaxpr: Jaxpr, args: list[Any], **special: reference.Rule
) -> list[Estimate | None]:
    """Estimate the results of a flat jaxpr, with `special` rules for some primitives."""
    estimate = functools.partial(reference.estimate_results, on_gpu=case.backend != "cpu")
    if not case.strict or case.before or case.after:  # any operation may be XLA's
        ops = enumerate(map(HostOp, jaxpr.eqns))
        places = [n for n, op in ops if (op.combiner or op.name) in reference.RULES]
        return estimate(jaxpr, args, {*places, *regions_in(jaxpr)}, rules=reference.RULES | special)
    own = functools.partial(_estimate_from_own_kernel, case)
    rules = reference.RULES | dict.fromkeys(reference.FUNCTIONS, own)
    return estimate(jaxpr, args, rules=rules | special)


def _estimate_with_a_call(case: Case, args: list[Any]) -> list[Estimate | None]:
    """Put `jax.jit` where `fuse` is, since JAX adds a gradient's terms on each side of a call."""
    called = transformed(case.function(jax.jit), case.inputs, case.transforms)[0]
    jaxpr, consts = flatten_to_operands(jax.make_jaxpr(called)(*args))
    return _estimate(case, jaxpr, [*consts, *args])


def _compare_as_derived(
    case: Case, results: Sequence[Any], plain: Jaxpr, consts: list[Any], args: list[Any]
) -> Verdict:
    """Judge the derivative of a loop, whose terms each fused body groups as a `jax.jit` would.

    It must have the bits of the operations that were derived, and be JAX's up to that grouping.
    """
    with machine_of(case), gpu_of(case):
        traced = jax.make_jaxpr(_fused_program(case))(*args)
    derived, own = reference.flatten_through_fusions(traced)
    verdict = _compare(results, _estimate(case, derived, [*own, *args]))
    if verdict.outcome == WRONG or case.has_recurrences:  # JAX's tree has other NaNs and errors
        return verdict
    regrouped = _estimate(case, plain, [*consts, *args], add_any=reference.regrouped_addition)
    if (loose := _compare(results, regrouped)).outcome == WRONG:
        return Verdict(WRONG, f"the derivation is at fault, in {loose.detail}")
    return verdict


def _allow_sharded_result(on_one_device: Any, sharded: np.ndarray, result: np.ndarray) -> Estimate:
    """Also allow the bits that JAX gives one operation at a time on the sharded arguments.

    Its gathers and scatters across devices lose a NaN, or the sign of a zero.
    """
    is_jaxs = same_bits(result, sharded)
    value, error = on_one_device
    return within(np.where(is_jaxs, sharded, value), np.where(is_jaxs, 0, error))


def _estimate_from_own_kernel(
    case: Case, op: HostOp, operands: Sequence[Estimate]
) -> list[Estimate]:
    """Demand of a function the bits that it has in its own kernel, so what follows is exact."""
    [general] = reference.elementary_function(op, operands)
    if general.value.dtype not in FLOATS:
        return [general]
    values = [x.value for x in operands]
    machine = {"cpu": case.machine["cpu"]} if "cpu" in case.machine else {}
    usual = Case([], [], [], backend=case.backend, card=case.card, x64=case.x64, machine=machine)
    alone = _fuse_on(lambda *xs: bind(op.eqn, *xs)[0], case.backend)
    alone = _LONE_KERNELS.setdefault((op.name, str(op.eqn.params), repr(usual)), alone)
    try:
        with machine_of(usual), gpu_of(usual):
            own = map_in_chunks(alone, values)
    except Exception as error:
        raise _WrongError(f"{op.name} alone: {error}") from error
    if text := difference(own, general):
        raise _WrongError(f"{op.name} alone: {text}")
    is_known = sum(x.error for x in operands) + exactly(own).error == 0
    is_known &= (own != 0) | (general.error == 0)  # an underflow may or may not be flushed
    return [within(np.where(is_known, own, general.value), np.where(is_known, 0, general.error))]


_LONE_KERNELS: dict[Any, Callable[..., Any]] = {}
