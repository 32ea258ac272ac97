"""Operands and expected results for every elementwise operation, shared by the back ends' tests."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from scipy import special

from fusedsl.ir.dtypes import ALL, BOOL, F32, F64, FLOATS, HALVES
from fusedsl.ir.operations import OPERATIONS

SIZE = 4096
PRECISE_SIZE = 256  # how many float64 results are compared with mpmath's

ELEMENTARY = {
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 1 / mp.sqrt(x)),
    "cbrt": (np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x))),
    "exp": (np.exp, mp.exp),
    "exp2": (np.exp2, lambda x: mp.mpf(2) ** x),
    "expm1": (np.expm1, mp.expm1),
    "log": (np.log, mp.log),
    "log1p": (np.log1p, mp.log1p),
    "pow": (np.power, mp.power),
    "logistic": (special.expit, mp.sigmoid),
    "tanh": (np.tanh, mp.tanh),
    "sinh": (np.sinh, mp.sinh),
    "cosh": (np.cosh, mp.cosh),
    "asinh": (np.arcsinh, mp.asinh),
    "acosh": (np.arccosh, mp.acosh),
    "atanh": (np.arctanh, mp.atanh),
    "sin": (np.sin, mp.sin),
    "cos": (np.cos, mp.cos),
    "tan": (np.tan, mp.tan),
    "asin": (np.arcsin, mp.asin),
    "acos": (np.arccos, mp.acos),
    "atan": (np.arctan, mp.atan),
    "atan2": (np.arctan2, mp.atan2),
    "erf": (special.erf, mp.erf),
    "erfc": (special.erfc, mp.erfc),
    "erf_inv": (lambda x: np.copysign(special.erfinv(x), x), mp.erfinv),
}
KEEP_THE_SIGN_OF_NAN = ("select", "neg", "abs", "bitcast")


class Case(NamedTuple):
    operation: str
    dtype: np.dtype
    result: np.dtype

    def __str__(self):
        return f"{self.operation}.{self.dtype}.{self.result}"


def cases(dtype):
    return [
        Case(name, dtype, result)
        for name, operation in OPERATIONS.items()
        if dtype in operation.accepts
        for result in _result_types(operation, dtype)
    ]


def _result_types(operation, dtype):
    if operation.name == "bitcast":
        return [other for other in operation.accepts if other.itemsize == dtype.itemsize]
    return {"same": [dtype], "bool": [BOOL], "given": ALL}[operation.result]


def operands(case):
    x, y = _pairs(case.dtype)
    if case.operation == "select":
        return [_pairs(BOOL)[0], x, y]
    return [x, y][: OPERATIONS[case.operation].arity]


@functools.cache
def _pairs(dtype):
    """Random values, then every pair of special ones."""
    rng = np.random.default_rng(ALL.index(dtype))
    if dtype == BOOL:
        return rng.random((2, SIZE)) < 0.5
    edges = _special_floats(dtype) if dtype in FLOATS else _special_integers(dtype)
    grid = np.stack(np.meshgrid(edges, edges)).reshape(2, -1)
    draw = random_floats if dtype in FLOATS else _random_integers
    randoms = [draw(rng, dtype, SIZE - grid.shape[1]) for _ in range(2)]
    return np.concatenate([randoms, grid], axis=1)


def _special_floats(dtype):
    info = jnp.finfo(dtype)
    below_one, overflow = 1 - float(info.epsneg), np.log(float(info.max))
    sizes = [0, np.inf, np.nan, info.max, info.tiny, 0.5, below_one / 2, below_one, 1, 2, 2.5, 3]
    sizes += [overflow - 0.01, overflow + 0.5, np.log(float(info.tiny)) + 0.01, 128, 2**31, 2**63]
    with np.errstate(over="ignore"):
        sizes = np.array(sizes, F64).astype(dtype)
    return np.concatenate([sizes, -sizes])


def random_floats(rng, dtype, size):
    info = jnp.finfo(dtype)
    signs = rng.choice([-1.0, 1.0], size)
    choices = [
        signs * 2.0 ** rng.uniform(info.minexp, info.maxexp, size),
        signs * 2.0 ** rng.uniform(-8, 24, size),
        signs * (1 - 2.0 ** rng.uniform(-info.nmant, 0, size)),
        rng.uniform(-1, 1, size),
        rng.uniform(-10, 10, size),
        rng.uniform(-0.72, 0.72, size) * info.maxexp,
        rng.integers(1, 1 << 13, size) * 2.0 ** rng.integers(-28, 4, size),  # ties when narrowed
        rng.integers(1, 1 << 19, size) * (np.pi / 2),
    ]
    with np.errstate(over="ignore"):
        return np.choose(rng.integers(len(choices), size=size), choices).astype(dtype)


def _special_integers(dtype):
    info = np.iinfo(dtype)
    edges = [0, 1, 2, 7, info.bits - 1, info.bits, info.bits + 1, info.max - 1, info.max]
    edges = np.array(edges, dtype)
    return np.concatenate([edges, ~edges])


def _random_integers(rng, dtype, size):
    info = np.iinfo(dtype)
    values = rng.integers(info.min, info.max, size, dtype, endpoint=True)
    return values >> rng.integers(0, info.bits, size, dtype)


def check(case, actual):
    """Exact operations must match JAX bit for bit, and the others be close to the true value."""
    assert actual.dtype == case.result, case
    if case.operation in ELEMENTARY:
        expected = _true_values(case)
        # Halves round a float32 result, whose 4 ulp are a small part of their own.
        slack = 4 * float(jnp.finfo(F32).eps) / float(jnp.finfo(case.dtype).eps)
        wrong = ulps(actual, expected) > (0.5 + slack if case.dtype in HALVES else 4)
        expected = expected[0]
    else:
        expected = _jax_results(case.dtype)[case]
        wrong = ~same_bits(actual, expected, case.operation in KEEP_THE_SIGN_OF_NAN)
    examples = [values[wrong][:4] for values in operands(case)]
    assert not wrong.any(), f"{case} of {examples}: {actual[wrong][:4]}, not {expected[wrong][:4]}"


def same_bits(actual, expected, signed_nans=False):
    """Apart from the payload of a NaN, and a subnormal's flushing to zero."""
    unsigned = f"u{actual.itemsize}"
    same = actual.view(unsigned) == expected.view(unsigned)
    if actual.dtype not in FLOATS:
        return same
    with np.errstate(invalid="ignore"):
        a, b = actual.astype(F64), expected.astype(F64)
    same_sign = np.signbit(a) == np.signbit(b)
    flushed = (np.maximum(abs(a), abs(b)) < _flush_limit(actual.dtype)) & ((a == 0) | (b == 0))
    return (
        same
        | (flushed & same_sign)
        | (np.isnan(a) & np.isnan(b) & (same_sign | ~np.bool(signed_nans)))
    )


def _flush_limit(dtype):
    return float(jnp.finfo(F64 if dtype == F64 else F32).tiny)


def ulps(actual, expected):
    """The error against the sum of a float64 value and a correction. Special values must match."""
    value, relative_correction = expected
    info = jnp.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        wide, rounded = actual.astype(F64), value.astype(actual.dtype)
        exponent = np.maximum(np.frexp(value)[1] - 1, info.minexp) - info.nmant
        error = abs(
            np.ldexp(wide, -exponent)
            - np.ldexp(value, -exponent)
            - np.ldexp(value, -exponent) * relative_correction
        )
        ordinary = np.isfinite(rounded.astype(F64)) & (value != 0) & ~np.isnan(wide)
    flushed = (wide == 0) & (abs(value) < _flush_limit(actual.dtype))
    matches = same_bits(actual, rounded)
    return np.where(ordinary & ~flushed, error, np.where(matches, 0, np.inf))


def true_values(operation, arguments, precise_size):
    """NumPy's float64 results, and mpmath's relative corrections to the first few of them."""
    fast, precise = ELEMENTARY[operation]
    with np.errstate(all="ignore"):
        wide = [x.astype(F64) for x in arguments]
        value = fast(*wide)
    correction = np.zeros_like(value)
    ordinary = np.isfinite([value, *wide]).all(axis=0) & (value != 0)
    with mp.workprec(100):
        for i in np.flatnonzero(ordinary)[:precise_size]:
            correction[i] = precise(*(mp.mpf(x[i]) for x in wide)) / value[i] - 1
    return value, correction


@functools.cache
def _true_values(case):
    # SciPy's float64 erfc is hundreds of ulp off, so all of its results need correcting.
    precise_size = 0 if case.dtype != F64 else SIZE if case.operation == "erfc" else PRECISE_SIZE
    return true_values(case.operation, operands(case), precise_size)


@functools.cache
def _jax_results(dtype):
    """One program for speed. Each result is one operation on arguments, so nothing is fused."""
    exact = [case for case in cases(dtype) if case.operation not in ELEMENTARY]

    def run(case, arguments):
        operation = OPERATIONS[case.operation]
        return operation.jax(*arguments, *[case.result] * (operation.result == "given"))

    with jax.enable_x64():
        results = jax.jit(lambda all: list(map(run, exact, all)))(list(map(operands, exact)))
    return dict(zip(exact, map(np.asarray, results), strict=True))
