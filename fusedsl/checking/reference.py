"""What a jaxpr may give under the numerical promise, found by running it one operation at a time.

An exact operation on exact operands must give JAX's bits. Sums and elementary functions must come
near their value in float64, and that error is carried through all that follows. So a comparison
that a rounding could turn either way raises no alarm, and one that it could not is checked.
"""

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

from fusedsl.checking.estimates import Estimate, exactly, farthest, smallest, wide, within
from fusedsl.checking.stepping import PLACEMENTS, Step, in_chunks, on_host
from fusedsl.ir.dtypes import ALL, BF16, F16, F32, F64, FLOATS, HALVES, I32, DType, widened
from fusedsl_primitives import is_structural, variables

Rule = Callable[[Step, Sequence[Estimate]], list[Estimate]]

# Errors in units of the type's epsilon. In float64 the reference is XLA's own function.
FUNCTION_ERRORS = {BF16: 2, F16: 2, F32: 5, F64: 4096}
SUM_ERROR = 16  # of the sum of the terms' sizes

# From which position on, and up to which, operands choose elements. They must be known exactly.
_CHOOSERS = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    **dict.fromkeys(["gather", "select_and_gather_add", "select_and_scatter_add"], slice(1, 2)),
    **{f"scatter{op}": slice(1, 2) for op in ("", "-add", "-sub", "-mul", "-min", "-max")},
}
# Between the ends of a wide range, these may do anything. By the operands that it applies to.
_STEEP = {"div": [1], "integer_pow": [0], "pow": [0], "rem": [0, 1], "atan2": [0, 1]}
_USERS_OWN = ("", "custom_partitioning", "ffi_call", "pallas_call", "pure_callback")
_PERIODIC = ("sin", "cos", "tan")
_UNDERFLOWING = ("mul", "div", "square", "convert_element_type")
_SUMS = ("add", "add_any", "sub")


@np.errstate(all="ignore")
def estimate(
    jaxpr: Jaxpr,
    args: Sequence[Any],
    left_to_xla: Container[int] = (),
    on_gpu: bool = False,
    rules: Mapping[str, Rule] | None = None,
) -> list[Estimate | None]:
    """`jaxpr` is flat. Loops and effects are not run, and what depends on them is None."""
    values: dict[Any, Estimate | None] = {
        var: exactly(on_host(arg)) for var, arg in zip(jaxpr.invars, args, strict=True)
    }

    def read(atom: Any) -> Estimate | None:
        if isinstance(atom, Literal):
            return exactly(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
        return values.get(atom)

    rewritable = _rewritable(jaxpr)
    for place, eqn in enumerate(jaxpr.eqns):
        operands = [x for atom in eqn.invars if (x := read(atom)) is not None]
        step = Step(eqn, place in left_to_xla or place in rewritable, on_gpu)
        if len(operands) == len(eqn.invars) and _can_run(step):
            rule = _rule_for(step, operands, rules or RULES)
            choosers = _CHOOSERS.get(step.name, slice(0))
            operands[choosers] = map(_unwrappable, operands[choosers])
            values.update(zip(eqn.outvars, rule(step, operands), strict=True))
    return list(map(read, jaxpr.outvars))


def _rewritable(jaxpr: Jaxpr) -> set[int]:
    """The arithmetic that the liberties of one-pass forms may round differently."""
    summed: set[Var] = set()
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name in ("reduce_sum", "dot_general") or summed & {*eqn.outvars}:
            summed.update(variables(eqn.invars))
    terms = summed & _after(jaxpr, "reduce_max", "reduce_min")  # halves are made in float32
    differences = _after(jaxpr, "dot_general") & _after(jaxpr, "reduce_sum")  # are factored

    def is_rewritable(name: str, result: Any) -> bool:
        is_term = name in (*_SUMS, *_UNDERFLOWING) and result in terms
        return (is_term and result.aval.dtype in HALVES) or (
            name in _SUMS and result in differences
        )

    eqns = ((n, eqn.primitive.name, x) for n, eqn in enumerate(jaxpr.eqns) for x in eqn.outvars)
    return {place for place, name, result in eqns if is_rewritable(name, result)}


def _after(jaxpr: Jaxpr, *names: str) -> set[Var]:
    found: set[Var] = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in names or found & {*variables(eqn.invars)}:
            found.update(eqn.outvars)
    return found


def _can_run(step: Step) -> bool:
    """A user's own primitive, kernel or callback need not run on the host, or twice."""
    if step.name in RULES:
        return True
    return not (step.eqn.effects or is_structural(step.eqn) or step.name in _USERS_OWN)


def _rule_for(step: Step, operands: Sequence[Estimate], rules: Mapping[str, Rule]) -> Rule:
    types = [atom.aval.dtype for atom in (*step.eqn.invars, *step.eqn.outvars)]  # type: ignore[attr-defined]
    choosers = operands[_CHOOSERS.get(step.name, slice(0))]
    if any(dtype not in ALL for dtype in types) or not all(x.is_exact for x in choosers):
        return _opaque
    return rules.get(step.combiner or step.name, _opaque)


def _unwrappable(index: Estimate) -> Estimate:
    """In int32, the one type in which no version of JAX wraps a wild index around."""
    if index.value.dtype in FLOATS:
        return index
    return index._replace(value=np.clip(wide(index.value), -(2**30), 2**31 - 1).astype(I32))


def _values(operands: Sequence[Estimate]) -> list[Any]:
    return [operand.value for operand in operands]


def _epsilon(dtype: DType) -> float:
    return float(jnp.finfo(dtype).eps)


def _size(value: np.ndarray) -> np.ndarray:
    """Zero where it is not finite."""
    return np.where(np.isfinite(wide(value)), np.abs(wide(value)), 0)


def _opaque(step: Step, operands: Sequence[Estimate]) -> list[Estimate]:
    """Nothing is known of how its results move with its operands."""
    spread = 0.0 if all(x.is_exact for x in operands) else np.inf
    estimates = []
    for value in step.all_results(*_values(operands)):
        is_loose = step.is_xlas and jnp.issubdtype(value.dtype, jnp.inexact)
        estimates.append(within(value, np.full(value.shape, np.inf if is_loose else spread)))
    return estimates


def _monotone(step: Step, operands: Sequence[Estimate]) -> list[Estimate]:
    """It moves elements, or picks the greatest or the least."""
    values = step.all_results(*_values(operands))
    if all(x.is_exact for x in operands):
        return list(map(exactly, values))
    ends = [step.all_results(*end) for end in zip(*(x.ends() for x in operands), strict=True)]
    return [within(v, farthest(v, others)) for v, *others in zip(values, *ends, strict=True)]


def _extremum(step: Step, operands: Sequence[Estimate]) -> list[Estimate]:
    [(value, error)] = _monotone(step, operands)
    if step.is_xlas and value.dtype in FLOATS:  # which may lose a NaN, or the sign of a zero
        error = np.where(np.isnan(wide(value)), np.inf, error + (value == 0) * smallest(F32))
    return [within(value, error)]


def _spread(
    step: Step, run: Callable[..., np.ndarray], centre: np.ndarray, operands: Sequence[Estimate]
) -> np.ndarray:
    """How far an elementwise result moves from `centre` as its operands vary."""
    if all(x.is_exact for x in operands):
        return np.zeros(centre.shape)
    corners = itertools.product(*([x.value] if x.is_exact else x.ends() for x in operands))
    error = farthest(centre, (in_chunks(run, corner) for corner in corners))
    lost = [x.unknown for x in operands]
    lost += [operands[n].error > _size(operands[n].value) / 4 for n in _STEEP.get(step.name, ())]
    if step.name in _PERIODIC:
        lost += [operands[0].error > 1 / 4, error > _size(centre) + 1]
    elif step.name in ("eq", "ne", "rem", "pow", "bitcast_convert_type"):
        lost.append(_may_jump(step, operands))
    return np.where(np.any(np.broadcast_arrays(*lost), axis=0), np.inf, error)


def _may_jump(step: Step, operands: Sequence[Estimate]) -> np.ndarray:
    """Where a result can differ between two ends that agree."""
    first, last = operands[0], operands[-1]
    is_inexact = first.error + last.error > 0
    match step.name:
        case "eq" | "ne":
            gap = np.abs(wide(first.value) - wide(last.value))
            return is_inexact & (gap <= 2 * (first.error + last.error))
        case "pow":  # defined at integer powers only
            return (last.error > 0) & (wide(first.value) < 0)
    return is_inexact


def _rounded(step: Step, operands: Sequence[Estimate]) -> list[Estimate]:
    """Elementwise, with one right answer for each set of operands."""
    value = in_chunks(step, _values(operands))
    error = _spread(step, step, value, operands)
    if value.dtype in FLOATS and step.name in _UNDERFLOWING:
        nonzero = np.broadcast_arrays(*(_size(x.value) > 0 for x in operands))
        error = error + ((value == 0) & np.all(nonzero, axis=0)) * smallest(value.dtype)
    if value.dtype in FLOATS and step.is_xlas:
        error = error + _epsilon(value.dtype) * _size(value) + (value == 0) * smallest(F32)
    return [within(value, error)]


def _bitcast(step: Step, operands: Sequence[Estimate]) -> list[Estimate]:
    """The bits of a NaN are not promised."""
    [(value, error)] = operands
    if step.result.shape != value.shape:
        return _opaque(step, operands)
    return _rounded(step, [Estimate(value, np.where(np.isnan(wide(value)), np.inf, error))])


def _select(step: Step, operands: Sequence[Estimate]) -> list[Estimate]:
    which, *cases = operands
    value = in_chunks(step, _values(operands))
    chosen = np.clip(which.value.astype(np.int64), 0, len(cases) - 1)
    error = np.select([chosen == n for n in range(len(cases))], [x.error for x in cases])
    if not which.is_exact:
        either = farthest(value, (end for case in cases for end in case.ends()))
        error = np.where(which.unknown, either, error)
    return [within(value, error)]


def function(step: Step, operands: Sequence[Estimate]) -> list[Estimate]:
    """Elementwise, and right to a few ulp."""
    if (dtype := step.result.dtype) not in FLOATS:
        return _rounded(step, operands)
    value, exact = (in_chunks(run, _values(operands)) for run in (step, step.in_float64))
    spread = _spread(step, step.in_float64, exact, operands)
    roundings = FUNCTION_ERRORS[dtype] + abs(step.eqn.params.get("y", 0))
    error = spread + roundings * _epsilon(dtype) * (_size(exact) + spread)
    error = error + farthest(value, [exact.astype(dtype)])
    is_nonzero = np.abs(exact) + spread > 0
    if dtype == F64:  # then `exact` itself may have been flushed
        is_nonzero |= operands[0].value != 0
    is_tiny = (_size(exact) < jnp.finfo(dtype).tiny) & is_nonzero
    return [within(value, error + is_tiny * np.isfinite(exact) * float(jnp.finfo(dtype).tiny))]


def _position(step: Step, operands: Sequence[Estimate]) -> list[Estimate]:
    """Known if the winner at its worst still beats the others at their best."""
    [x], [axis] = operands, step.eqn.params["axes"]
    value = step(x.value)
    if x.is_exact:
        return [exactly(value)]
    worst, best = x.ends() if step.name == "argmax" else x.ends()[::-1]
    wins = np.indices(x.value.shape, sparse=True)[axis] == np.expand_dims(value, axis)
    is_open = (step(np.where(wins, worst, best)) != value) | x.unknown.any(axis)
    return [within(value, wide(is_open))]


def _on_terms(
    step: Step, operands: Sequence[Estimate], change: Callable[[Estimate], np.ndarray]
) -> np.ndarray:
    """The operation in float64, with `change` applied to each operand that it sums."""
    choosers = range(len(operands))[_CHOOSERS.get(step.name, slice(0))]
    given = [x.value if n in choosers else change(x) for n, x in enumerate(operands)]
    if step.name == "scatter-sub":
        given[2] = -given[2]
    return step.in_float64(*given)


def _has_known_sign(x: Estimate) -> np.ndarray:
    return wide(x.error <= _size(x.value) / 2)


def _sum(step: Step, operands: Sequence[Estimate], roundings: int = SUM_ERROR) -> list[Estimate]:
    """A sum of products of its operands, in any order."""
    dtype, narrowest = step.result.dtype, operands[0].value.dtype
    if dtype not in FLOATS or narrowest not in FLOATS:
        return _opaque(step, operands)
    exact = step.in_float64(*_values(operands))
    size = most = _on_terms(step, operands, lambda x: _size(x.value))
    if not all(x.is_exact for x in operands):
        most = _on_terms(step, operands, lambda x: _size(x.value) + x.error)
    unit = roundings * _epsilon(widened(dtype)) + _epsilon(dtype)
    if step.is_xlas:  # which may add one term after another, and in their own type
        terms = _on_terms(step, operands, lambda x: np.ones(x.value.shape))
        totals = widened(dtype) if step.name == "dot_general" else dtype
        unit = unit + np.minimum(terms * _epsilon(totals), 1)
    if step.name == "dot_general":  # a half factor may be rounded before it is rescaled
        halves = [x.value.dtype for x in operands if x.value.dtype in HALVES]
        unit = unit + sum(map(_epsilon, halves)) + step.rounds_factors * 2 * _epsilon(F16)
    # XLA starts some sums from their first term, and others from 0.0.
    may_vanish = (most > 0) | np.signbit(exact) | step.is_xlas
    may_vanish |= dtype == F64 and len(operands) > 1  # then `most` itself may have underflowed
    if step.name == "dot_general" and not step.eqn.params["dimension_numbers"][0][0]:
        # No 0.0 is added to a lone product, so a zero has the sign of its factors.
        may_vanish |= _on_terms(step, operands, _has_known_sign) == 0
    error = most - size + unit * most + may_vanish * SUM_ERROR * float(jnp.finfo(dtype).tiny)
    # An infinite term decides the sum, unless it has a factor of unknown sign.
    is_signed = len(operands) == 1 or all(_has_known_sign(x).all() for x in operands)
    # XLA multiplies a group's channels by zeros for the other groups, and so spreads infinities.
    is_signed &= step.name != "conv_general_dilated"
    error = np.where(np.isfinite(exact), error, 0 if is_signed else np.inf)
    is_narrow = step.is_xlas or step.name == "fmuladd"  # which may round its product
    is_safe = most < float(jnp.finfo(dtype if is_narrow else widened(dtype)).max) / 2
    return [within(exact.astype(dtype), np.where(is_safe, error, np.inf))]


def _convolution(step: Step, operands: Sequence[Estimate]) -> list[Estimate]:
    """Only for some shapes does XLA multiply padding by its weight, which may be infinite."""
    [(value, error)] = _sum(step, operands)
    _, weights, results = step.eqn.params["dimension_numbers"]
    is_wild = ~np.isfinite(operands[1].value) | operands[1].unknown
    channels = np.expand_dims(is_wild.any(weights[1:]), (results[0], *results[2:]))
    return [within(value, np.where(channels, np.inf, error))]


def _product(step: Step, operands: Sequence[Estimate]) -> list[Estimate]:
    """In some order its partial products may overflow, or vanish."""
    if step.result.dtype not in FLOATS:
        return _opaque(step, operands)
    factors = max(operands[0].value.shape, default=1) if "cum" in step.name else 0
    factors += operands[0].value.size // max(step.result.size, 1)
    [(value, error)] = _sum(step, operands, SUM_ERROR + factors)
    if step.is_xlas:  # which may round each partial product to its own type
        error = error + factors * _epsilon(value.dtype) * _size(value)
    limits = jnp.finfo(value.dtype if step.is_xlas else widened(value.dtype))
    greatest = _on_terms(step, operands, lambda x: np.maximum(_size(x.value) + x.error, 1))
    least = _on_terms(step, operands, _least_factor)
    is_safe = (greatest < float(limits.max) / 2) & (least > 2 * float(limits.tiny))
    return [within(value, np.where(is_safe, error, np.inf))]


def _least_factor(x: Estimate) -> np.ndarray:
    size = _size(x.value)
    return np.where(size + x.error == 0, 1, np.clip(size - x.error, 0, 1))


FUNCTIONS = """acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erf_inv erfc exp exp2 expm1
    integer_pow log log1p log2 logistic one_minus_square pow rsqrt sin sinh tan tanh""".split()  # noqa: SIM905
_NAMES: dict[Rule, str] = {
    _rounded: """abs add add_any and ceil clamp clz convert_element_type div eq floor ge gt
        is_finite le lt max min mul mulhi ne neg nextafter not or population_count rem round
        shift_left shift_right_arithmetic shift_right_logical sign sqrt square sub xor""",
    _monotone: """broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather name
        optimization_barrier pad reduce_and reduce_or reshape rev scatter scatter-max scatter-min
        select_and_gather_add slice split squeeze stack stage stop_gradient tile transpose
        unstack""",
    _sum: """cumsum dot_general fmuladd reduce_sum reduce_window_sum
        scatter-add scatter-mul scatter-sub select_and_scatter_add""",
    partial(_sum, roundings=4 * SUM_ERROR): "polynomial",
    _extremum: "cummax cummin reduce_max reduce_min reduce_window_max reduce_window_min",
    _product: "cumprod reduce_prod",
    _position: "argmax argmin",
    _convolution: "conv_general_dilated",
    _bitcast: "bitcast_convert_type",
    _select: "select_n",
    function: " ".join(FUNCTIONS),
}
RULES: dict[str, Rule] = {name: rule for rule, names in _NAMES.items() for name in names.split()}
RULES |= dict.fromkeys(PLACEMENTS, _monotone)
RULES |= {"by add": _sum, "by mul": _product, "by max": _extremum, "by min": _extremum}
