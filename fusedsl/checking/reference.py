"""What a jaxpr may give under the numerical promise, found by running it one operation at a time.

An exact operation on exact operands must give JAX's bits. Sums and elementary functions must come
near their value in float64, and that error is carried through all that follows. So a comparison
that a rounding could turn either way raises no alarm, and one that it could not is checked.
"""

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn
from jax.lax import Precision

from fusedsl.checking import cumulative, factorizations
from fusedsl.checking.estimates import Estimate, as_f64, exactly, flush_limit, widest_gap, within
from fusedsl.checking.evaluator import Evaluator
from fusedsl.checking.host_ops import PLACEMENTS, HostOp, to_host
from fusedsl.checking.liberties import UNDERFLOWING, accumulations, rewritable_equations
from fusedsl.frontend.linalg import LARGEST_ORDER
from fusedsl.ir.dtypes import ALL, BF16, F16, F32, F64, FLOATS, HALVES, I32, DType, widened
from fusedsl_primitives import is_structural, open_jaxpr
from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.inlining import flatten_to_operands

Rule = Callable[[HostOp, Sequence[Estimate]], list[Estimate]]

# Errors in units of the type's epsilon. In float64 the reference is XLA's own function.
FUNCTION_ERRORS = {BF16: 2, F16: 2, F32: 5, F64: 4096}
SUM_ERROR = 16  # of the sum of the terms' sizes
REGROUPING_ERROR = 4  # of the sizes of an addition's operands
_TF32_OVERFLOW = (2 - 2**-11) * 2.0**127  # from here on, a float32 rounds to an infinity

# The operands that are indices. They must be known exactly.
_INDEX_OPERANDS = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    **dict.fromkeys(["gather", "select_and_gather_add", "select_and_scatter_add"], slice(1, 2)),
    **{f"scatter{op}": slice(1, 2) for op in ("", "-add", "-sub", "-mul", "-min", "-max")},
}
# If these operands are uncertain, the result need not lie between its values at their bounds.
_STEEP = {"div": [1], "integer_pow": [0], "pow": [0], "rem": [0, 1], "atan2": [0, 1]}
_USER_CODE = ("", "custom_partitioning", "ffi_call", "pallas_call", "pure_callback")
_PERIODIC = ("sin", "cos", "tan")


@np.errstate(all="ignore")
def estimate_results(
    jaxpr: Jaxpr,
    args: Sequence[Any],
    left_to_xla: Container[int] = (),
    on_gpu: bool = False,
    rules: Mapping[str, Rule] | None = None,
) -> list[Estimate | None]:
    """Return what each result of a flat `jaxpr` may be. `left_to_xla` numbers equations.

    The bodies of a loop or a branch are in kernels unless its own number is among those. A result
    is None if it depends on an effect, or on a branch that a rounding could turn.
    """
    estimator = _Estimator(_exact_equations(jaxpr, left_to_xla), on_gpu, rules or RULES)
    return estimator.run(jaxpr, [exactly(to_host(arg)) for arg in args])


def flatten_through_fusions(closed: Any) -> tuple[Jaxpr, list[Any]]:
    """Flatten a jaxpr, and also the fusions in it that have the options of the first."""
    fusions = (eqn for eqn in open_jaxpr(closed)[0].eqns if builtin_name(eqn) == "fusion")
    return flatten_to_operands(closed, next((eqn.params["compiler"] for eqn in fusions), None))


def _exact_equations(jaxpr: Jaxpr, left_to_xla: Container[int] = ()) -> set[int]:
    """Return the ids of the equations that must round as they are written."""
    exact = {*range(len(jaxpr.eqns))} - rewritable_equations(jaxpr)
    return {id(jaxpr.eqns[n]) for n in exact if n not in left_to_xla}


@dataclass
class _Estimator(Evaluator):
    in_kernels: set[int]  # the ids of equations
    on_gpu: bool
    rules: Mapping[str, Rule]
    regrouped: set[int] = field(default_factory=set)  # the ids of additions
    # A flat copy of a body for each equation that has it, so that an id tells where it stands.
    bodies: dict[tuple[int, int], tuple[Jaxpr, list[Estimate]]] = field(default_factory=dict)

    def run_body(self, eqn: JaxprEqn, body: Any, args: Sequence[Estimate]) -> list[Any]:
        if (key := (id(eqn), id(body))) not in self.bodies:
            flat, consts = flatten_through_fusions(body)
            self.bodies[key] = flat, [exactly(to_host(x)) for x in consts]
            if id(eqn) in self.in_kernels:
                self.in_kernels |= _exact_equations(flat)
            if builtin_name(eqn) == "scan" or body is eqn.params.get("body_jaxpr"):
                self.regrouped.update(map(id, accumulations(eqn, flat)))
        flat, consts = self.bodies[key]
        return self.run(flat, [*consts, *args])

    def wrap(self, array: Any) -> Estimate:
        return exactly(array)

    def decide(self, predicate: Estimate) -> np.ndarray | None:
        return predicate.value if predicate.is_exact else None

    def apply(self, eqn: JaxprEqn, operands: list[Estimate]) -> list[Estimate] | None:
        op = HostOp(eqn, id(eqn) not in self.in_kernels, self.on_gpu and _may_use_tf32(eqn))
        if not _can_run(op):
            return None
        indices = _INDEX_OPERANDS.get(op.name, slice(0))
        has_our_types = all(x.aval.dtype in ALL for x in (*eqn.invars, *eqn.outvars))  # type: ignore[attr-defined]
        may_use_rule = has_our_types and all(x.is_exact for x in operands[indices])
        rule = self.rules.get(op.combiner or op.name, _black_box) if may_use_rule else _black_box
        rule = regrouped_addition if may_use_rule and id(eqn) in self.regrouped else rule
        operands[indices] = map(_clip_index, operands[indices])
        return rule(op, operands)


def _may_use_tf32(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general" or eqn.params["precision"] == (Precision.HIGHEST,) * 2:
        return False
    return any(x.aval.dtype == F32 for x in eqn.invars)  # type: ignore[attr-defined]


def _allow_tf32_overflow(x: Estimate) -> Estimate:
    return x._replace(error=np.where(_size(x.value) + x.error >= _TF32_OVERFLOW, np.inf, x.error))


def _can_run(op: HostOp) -> bool:
    """Rule out a user's primitive, kernel or callback: it may not run on the host, or twice."""
    if op.name in RULES:
        return True
    return not (op.eqn.effects or is_structural(op.eqn) or op.name in _USER_CODE)


def _clip_index(index: Estimate) -> Estimate:
    """Clip an index to int32, the one type in which no version of JAX wraps a wild one around."""
    if index.value.dtype in FLOATS:
        return index
    return index._replace(value=np.clip(as_f64(index.value), -(2**30), 2**31 - 1).astype(I32))


def _values(operands: Sequence[Estimate]) -> list[Any]:
    return [operand.value for operand in operands]


def _epsilon(dtype: DType) -> float:
    return float(jnp.finfo(dtype).eps)


def _size(value: np.ndarray) -> np.ndarray:
    """Return the absolute values in float64, with zero for those that are not finite."""
    return np.where(np.isfinite(as_f64(value)), np.abs(as_f64(value)), 0)


def _black_box(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate an operation of which nothing is known: exact operands give JAX's results."""
    spread = 0.0 if all(x.is_exact for x in operands) else np.inf
    estimates = []
    for value in op.results(*_values(operands)):
        is_loose = op.in_xla and jnp.issubdtype(value.dtype, jnp.inexact)
        estimates.append(within(value, np.full(value.shape, np.inf if is_loose else spread)))
    return estimates


def _monotonic(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate an operation that moves elements, or picks the greatest or the least."""
    values = op.results(*_values(operands))
    if all(x.is_exact for x in operands):
        return list(map(exactly, values))
    ends = [op.results(*end) for end in zip(*(x.bounds() for x in operands), strict=True)]
    return [within(v, widest_gap(v, others)) for v, *others in zip(values, *ends, strict=True)]


def _extremum(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    [(value, error)] = _monotonic(op, operands)
    if op.in_xla and value.dtype in FLOATS:  # which may lose a NaN, or the sign of a zero
        error = np.where(np.isnan(as_f64(value)), np.inf, error + (value == 0) * flush_limit(F32))
    return [within(value, error)]


def _propagated_error(
    op: HostOp, run: Callable[..., np.ndarray], centre: np.ndarray, operands: Sequence[Estimate]
) -> np.ndarray:
    """Return how far an elementwise result moves from `centre` as its operands vary."""
    if all(x.is_exact for x in operands):
        return np.zeros(centre.shape)
    corners = itertools.product(*([x.value] if x.is_exact else x.bounds() for x in operands))
    error = widest_gap(centre, (run(*np.broadcast_arrays(*corner)) for corner in corners))
    lost = [x.unknown for x in operands]
    lost += [operands[n].error > _size(operands[n].value) / 4 for n in _STEEP.get(op.name, ())]
    if op.name in _PERIODIC:
        lost += [operands[0].error > 1 / 4, error > _size(centre) + 1]
    elif op.name in ("eq", "ne", "rem", "pow", "bitcast_convert_type"):
        lost.append(_may_jump(op, operands))
    return np.where(np.any(np.broadcast_arrays(*lost), axis=0), np.inf, error)


def _may_jump(op: HostOp, operands: Sequence[Estimate]) -> np.ndarray:
    """Mark the results that can differ between two bounds at which they agree."""
    first, last = operands[0], operands[-1]
    is_inexact = first.error + last.error > 0
    match op.name:
        case "eq" | "ne":
            gap = np.abs(as_f64(first.value) - as_f64(last.value))
            return is_inexact & (gap <= 2 * (first.error + last.error))
        case "pow":  # defined at integer powers only
            return (last.error > 0) & (as_f64(first.value) < 0)
    return is_inexact


def _correctly_rounded(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate an elementwise operation that has one right answer for each set of operands."""
    value = op(*np.broadcast_arrays(*_values(operands)))  # so that a division is a true one
    error = _propagated_error(op, op, value, operands)
    if value.dtype in FLOATS and op.name in UNDERFLOWING:
        nonzero = np.broadcast_arrays(*(_size(x.value) > 0 for x in operands))
        error = error + ((value == 0) & np.all(nonzero, axis=0)) * flush_limit(value.dtype)
    if value.dtype in FLOATS and op.in_xla:
        error = error + _epsilon(value.dtype) * _size(value) + (value == 0) * flush_limit(F32)
    return [within(value, error)]


def regrouped_addition(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate one of several additions whose terms may be grouped in any way."""
    [(value, error)] = _correctly_rounded(op, operands)
    if value.dtype not in FLOATS:
        return [Estimate(value, error)]
    limits, most = jnp.finfo(value.dtype), sum(_size(x.value) + x.error for x in operands)
    slack = REGROUPING_ERROR * float(limits.eps) * most + float(limits.tiny)
    error = error + np.where(np.isfinite(as_f64(value)), slack, 0)
    return [within(value, np.where(most < float(limits.max) / 2, error, np.inf))]


def _bitcast(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate a bitcast. The bits of a NaN are not promised."""
    [(value, error)] = operands
    if op.result.shape != value.shape:
        return _black_box(op, operands)
    error = np.where(np.isnan(as_f64(value)), np.inf, error)
    return _correctly_rounded(op, [Estimate(value, error)])


def _select(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    which, *cases = operands
    value = op(*_values(operands))
    chosen = np.clip(which.value.astype(np.int64), 0, len(cases) - 1)
    error = np.select([chosen == n for n in range(len(cases))], [x.error for x in cases])
    if not which.is_exact:
        either = widest_gap(value, (end for case in cases for end in case.bounds()))
        error = np.where(which.unknown, either, error)
    return [within(value, error)]


def elementary_function(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate an elementwise function that is right to a few ulp."""
    if (dtype := op.result.dtype) not in FLOATS:
        return _correctly_rounded(op, operands)
    value, exact = op(*_values(operands)), op.in_float64(*_values(operands))
    spread = _propagated_error(op, op.in_float64, exact, operands)
    roundings = FUNCTION_ERRORS[dtype] + abs(op.eqn.params.get("y", 0))
    error = spread + roundings * _epsilon(dtype) * (_size(exact) + spread)
    error = error + widest_gap(value, [exact.astype(dtype)])
    is_nonzero = np.abs(exact) + spread > 0
    if dtype == F64:  # then `exact` itself may have been flushed
        is_nonzero |= operands[0].value != 0
    is_tiny = (_size(exact) < jnp.finfo(dtype).tiny) & is_nonzero
    return [within(value, error + is_tiny * np.isfinite(exact) * float(jnp.finfo(dtype).tiny))]


def _arg_extremum(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate an argmax: it is known if the winner at its worst beats the rest at their best."""
    [x], [axis] = operands, op.eqn.params["axes"]
    value = op(x.value)
    if x.is_exact:
        return [exactly(value)]
    worst, best = x.bounds() if op.name == "argmax" else x.bounds()[::-1]
    wins = np.indices(x.value.shape, sparse=True)[axis] == np.expand_dims(value, axis)
    is_open = (op(np.where(wins, worst, best)) != value) | x.unknown.any(axis)
    return [within(value, as_f64(is_open))]


def _run_on_terms(
    op: HostOp, operands: Sequence[Estimate], change: Callable[[Estimate], np.ndarray]
) -> np.ndarray:
    """Run the operation in float64, with `change` applied to each operand that it sums."""
    indices = range(len(operands))[_INDEX_OPERANDS.get(op.name, slice(0))]
    given = [x.value if n in indices else change(x) for n, x in enumerate(operands)]
    if op.name == "scatter-sub":
        given[2] = -given[2]
    return op.in_float64(*given)


def _has_known_sign(x: Estimate) -> np.ndarray:
    return as_f64(x.error <= _size(x.value) / 2)


def _sum(op: HostOp, operands: Sequence[Estimate], roundings: int = SUM_ERROR) -> list[Estimate]:
    """Estimate a sum, in any order, of products of the operands."""
    dtype = op.result.dtype
    if dtype not in FLOATS or not any(x.value.dtype in FLOATS for x in operands):
        return _black_box(op, operands)
    if op.uses_tf32:
        operands = list(map(_allow_tf32_overflow, operands))
    exact = op.in_float64(*_values(operands))
    size = most = _run_on_terms(op, operands, lambda x: _size(x.value))
    if not all(x.is_exact for x in operands):
        most = _run_on_terms(op, operands, lambda x: _size(x.value) + x.error)
    unit = roundings * _epsilon(widened(dtype)) + _epsilon(dtype)
    if op.in_xla:  # which may add one term after another, and in their own type
        terms = _run_on_terms(op, operands, lambda x: np.ones(x.value.shape))
        totals = widened(dtype) if op.name == "dot_general" else dtype
        unit = unit + np.minimum(terms * _epsilon(totals), 1)
    if op.name == "dot_general":  # a 16-bit operand may be rounded before it is rescaled
        halves = [x.value.dtype for x in operands if x.value.dtype in HALVES]
        unit = unit + sum(map(_epsilon, halves)) + op.uses_tf32 * 2 * _epsilon(F16)
    # XLA starts some sums from their first term, and others from 0.0.
    may_vanish = (most > 0) | np.signbit(exact) | op.in_xla
    may_vanish |= dtype == F64 and len(operands) > 1  # then `most` itself may have underflowed
    if op.name == "dot_general" and not op.eqn.params["dimension_numbers"][0][0]:
        # No 0.0 is added to a lone product, so a zero has the sign of its factors.
        may_vanish |= _run_on_terms(op, operands, _has_known_sign) == 0
    error = most - size + unit * most + may_vanish * SUM_ERROR * float(jnp.finfo(dtype).tiny)
    # An infinite term decides the sum, unless it has a factor of unknown sign.
    is_signed = len(operands) == 1 or all(_has_known_sign(x).all() for x in operands)
    # XLA multiplies a group's channels by zeros for the other groups, and so spreads infinities.
    is_signed &= op.name != "conv_general_dilated"
    error = np.where(np.isfinite(exact), error, 0 if is_signed else np.inf)
    is_narrow = op.in_xla or op.name == "fmuladd"  # which may round its product
    is_safe = most < float(jnp.finfo(dtype if is_narrow else widened(dtype)).max) / 2
    return [within(exact.astype(dtype), np.where(is_safe, error, np.inf))]


def _adding_scatter(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate a scatter that adds. Where no two updates collide, each is one addition."""
    if op.in_xla or not op.distinct_updates(*_values(operands)):
        return _sum(op, operands)
    value = op(*_values(operands))
    corners = itertools.product(*([x.value] if x.is_exact else x.bounds() for x in operands))
    is_exact = all(x.is_exact for x in operands)
    return [within(value, widest_gap(value, [] if is_exact else itertools.starmap(op, corners)))]


def _convolution(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate a convolution. For some shapes XLA multiplies padding by an infinite weight."""
    [(value, error)] = _sum(op, operands)
    _, weights, results = op.eqn.params["dimension_numbers"]
    is_wild = ~np.isfinite(operands[1].value) | operands[1].unknown
    channels = np.expand_dims(is_wild.any(weights[1:]), (results[0], *results[2:]))
    return [within(value, np.where(channels, np.inf, error))]


def _prod(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate a product of many elements, which may overflow or vanish in some order."""
    if op.result.dtype not in FLOATS:
        return _black_box(op, operands)
    factors = max(operands[0].value.shape, default=1) if "cum" in op.name else 0
    factors += operands[0].value.size // max(op.result.size, 1)
    [(value, error)] = _sum(op, operands, SUM_ERROR + factors)
    if op.in_xla:  # which may round each partial product to its own type
        error = error + factors * _epsilon(value.dtype) * _size(value)
    limits = jnp.finfo(value.dtype if op.in_xla else widened(value.dtype))
    greatest = _run_on_terms(op, operands, lambda x: np.maximum(_size(x.value) + x.error, 1))
    least = _run_on_terms(op, operands, _least_factor)
    is_safe = (greatest < float(limits.max) / 2) & (least > 2 * float(limits.tiny))
    return [within(value, np.where(is_safe, error, np.inf))]


def _least_factor(x: Estimate) -> np.ndarray:
    size = _size(x.value)
    return np.where(size + x.error == 0, 1, np.clip(size - x.error, 0, 1))


def _small_matrices(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate a factor or a solve. Intervals grow too wide for those that only XLA takes."""
    if op.result.dtype not in (F32, F64) or operands[0].value.shape[-1] > LARGEST_ORDER:
        return _black_box(op, operands)
    is_factor = op.name == "cholesky"
    return (factorizations.cholesky if is_factor else factorizations.triangular_solve)(op, operands)


FUNCTIONS = """acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erf_inv erfc exp exp2 expm1
    integer_pow log log1p log2 logistic one_minus_square pow rsqrt sin sinh tan tanh""".split()  # noqa: SIM905
_PRIMITIVES_BY_RULE: dict[Rule, str] = {
    _correctly_rounded: """abs add add_any and ceil clamp clz convert_element_type div eq floor ge
        gt is_finite le lt max min mul mulhi ne neg nextafter not or population_count rem round
        shift_left shift_right_arithmetic shift_right_logical sign sqrt square sub xor""",
    _monotonic: """broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather name
        optimization_barrier pad reduce_and reduce_or reshape rev scatter scatter-max scatter-min
        select_and_gather_add slice split squeeze stack stage stop_gradient tile transpose
        unstack""",
    _sum: """cumsum dot_general fmuladd reduce_sum reduce_window_sum
        scatter-mul select_and_scatter_add""",
    _adding_scatter: "scatter-add scatter-sub",
    partial(_sum, roundings=4 * SUM_ERROR): "polynomial",
    _extremum: "cummax cummin reduce_max reduce_min reduce_window_max reduce_window_min",
    _prod: "cumprod reduce_prod",
    _arg_extremum: "argmax argmin",
    _convolution: "conv_general_dilated",
    _small_matrices: "cholesky triangular_solve",
    cumulative.log_sum_exp: "cumlogsumexp",
    cumulative.linear_recurrence: "linear_recurrence",
    _bitcast: "bitcast_convert_type",
    _select: "select_n",
    elementary_function: " ".join(FUNCTIONS),
}
RULES: dict[str, Rule] = {
    name: rule for rule, names in _PRIMITIVES_BY_RULE.items() for name in names.split()
}
RULES |= dict.fromkeys(PLACEMENTS, _monotonic)
RULES |= {"by add": _sum, "by mul": _prod, "by max": _extremum, "by min": _extremum}
