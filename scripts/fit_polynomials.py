"""Fit the polynomials of the elementary functions.

    python scripts/fit_polynomials.py > fusedsl/kernel/math/polynomials.py

Each fit minimizes the largest relative error of the function that uses it. Coefficients are rounded
one at a time, lowest first, so that the others make up for each rounding.
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mpmath as mp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

Function = Callable[[Any], Any]

NODES = 400
TYPES = {"F32": np.float32, "F64": np.float64}


@dataclass(frozen=True)
class Domain:
    low: float
    high: float
    degree: int
    center: float = 0.0  # the polynomial is in powers of the distance from here


@dataclass(frozen=True)
class Fit:
    name: str
    formula: str
    target: Function
    weight: Function  # the relative error of the formula for each unit of error in P
    domains: dict[str, Domain]


def odd(name: str, function: Function, high: float, degrees: dict[str, int]) -> Fit:
    """Return the fit of an odd function with slope 1 at 0, on [-high, high]."""
    return Fit(
        name,
        f"{name.lower()}(x) = x + x^3 P(x^2)",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        {key: Domain(0, high**2, degree) for key, degree in degrees.items()},
    )


def exponential(name: str, domain: Domain) -> Fit:
    return Fit(
        name,
        "exp(x) = 1 + x P(x)",
        lambda x: mp.expm1(x) / x,
        lambda x: x / mp.exp(x),
        {"F32": domain},
    )


def erfc_exponent(t: Any) -> Any:
    x = 1 / t - 1
    return mp.log(mp.erfc(x) / t) + x * x


def erf_inv_ratio(w: Any) -> Any:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


FITS = [
    exponential("EXP", Domain(-0.3466, 0.3466, 4)),
    exponential("EXP_WIDE", Domain(-0.3466, 0.6932, 5)),
    Fit(
        "EXPM1",
        "expm1(x) = x + x^2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        {"F32": Domain(-0.3466, 0.3466, 4), "F64": Domain(-0.3466, 0.3466, 9)},
    ),
    Fit(
        "LOG1P",
        "log1p(x) = x + x^2 P(x)",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
        {"F32": Domain(-0.25, 0.5, 7), "F64": Domain(-0.25, 0.5, 19)},
    ),
    Fit(
        "ATANH",
        "2 atanh(x) = 2 x + x^3 (2 / 3 + x^2 P(x^2))",
        lambda z: ((2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z - mp.mpf(2) / 3) / z,
        lambda z: z**2 / 2,
        {"F64": Domain(0, 0.04, 7)},
    ),
    odd("SINH", mp.sinh, 1, {"F32": 2, "F64": 6}),
    Fit(
        "TANH",
        "tanh(x) = u / (u + 2), with u = v (v + 2) and v = x + x^2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 * mp.exp(-x) / (mp.sinh(x) * mp.cosh(x)),
        {"F32": Domain(0, 9.2, 8)},
    ),
    odd("SIN", mp.sin, 0.83, {"F32": 2, "F64": 5}),
    Fit(
        "COS",
        "cos(x) = 1 + x^2 P(x^2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        {"F32": Domain(0, 0.83**2, 3), "F64": Domain(0, 0.83**2, 6)},
    ),
    odd("TAN", mp.tan, 0.83, {"F32": 6, "F64": 14}),
    odd("ASIN", mp.asin, 0.5, {"F32": 4, "F64": 11}),
    odd("ATAN", mp.atan, 1, {"F32": 7, "F64": 19}),
    Fit(
        "ERF_EXPONENT",
        "erf(x) = -expm1(x P(x))",
        lambda x: mp.log(mp.erfc(x)) / x,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        {"F32": Domain(0, 4, 8)},
    ),
    Fit(
        "ERF",
        "erf(x) = x P(x^2)",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z),
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        {"F64": Domain(0, 1, 11)},
    ),
    Fit(
        "ERFC",
        "erfc(x) = t exp(P(t) - x^2), with t = 1 / (1 + x)",
        erfc_exponent,
        lambda t: 1,
        {"F32": Domain(0.095, 1, 12, 0.5), "F64": Domain(0.035, 1, 32, 0.5)},
    ),
    Fit(
        "ERF_INV",
        "erf_inv(x) = x P(w), with w = -log(1 - x^2)",
        erf_inv_ratio,
        lambda w: 1 / erf_inv_ratio(w),
        {"F32": Domain(0, 5, 9, 2), "F64": Domain(0, 5, 22, 2)},
    ),
    Fit(
        "ERF_INV_TAIL",
        "erf_inv(x) = x P(s), with s = sqrt(-log(1 - x^2))",
        lambda s: erf_inv_ratio(s * s),
        lambda s: 1 / erf_inv_ratio(s * s),
        {"F32": Domain(2.23, 4, 9, 3), "F64": Domain(2.23, 6.01, 29, 4)},
    ),
]


def minimax(basis: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Solve by Lawson's algorithm: least squares, reweighted towards the largest errors."""
    emphasis = np.ones(len(target))
    for _ in range(60):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0]
        emphasis *= np.abs(basis @ solution - target)
        emphasis = emphasis / emphasis.max() + 1e-12
    return solution


def solve(fit: Fit, domain: Domain, rounded: Function) -> tuple[list[float], float]:
    """Return the coefficients, and the largest relative error that they leave."""
    interval = [domain.low - domain.center, domain.high - domain.center]
    nodes = np.interp(np.polynomial.chebyshev.chebpts1(NODES), [-1, 1], interval)
    targets = [fit.target(mp.mpf(x) + domain.center) for x in nodes]
    weights = np.array([abs(float(fit.weight(mp.mpf(x) + domain.center))) for x in nodes])
    coefficients = np.zeros(domain.degree + 1)

    def errors() -> np.ndarray:
        values = [mp.polyval(list(coefficients[::-1]), mp.mpf(x)) for x in nodes]
        return weights * [float(t - v) for t, v in zip(targets, values, strict=True)]

    # Only corrections are solved for in float64, so the fit can be finer than float64 resolves.
    for power in range(domain.degree + 1):
        terms = [Chebyshev.basis(k, interval) for k in range(domain.degree + 1 - power)]
        basis = np.stack([term(nodes) * nodes**power * weights for term in terms], axis=1)
        for _ in range(2):
            correction = Chebyshev(minimax(basis, errors()), interval).convert(kind=Polynomial).coef
            coefficients[power : power + len(correction)] += correction.astype(float)
        coefficients[power] = rounded(coefficients[power])
    return coefficients.tolist(), float(np.abs(errors()).max())


def table(fit: Fit) -> str:
    lines = [f"# {fit.formula}", f"{fit.name} = {{"]
    for key, domain in fit.domains.items():
        coefficients, error = solve(fit, domain, TYPES[key])
        numbers = ", ".join(str(TYPES[key](c)) for c in coefficients)
        interval = f"[{domain.low:.4g}, {domain.high:.4g}]"
        lines += [
            f"    {key}: Polynomial({domain.center}, (  # on {interval}, within {error:.1e}",
            textwrap.indent(textwrap.fill(numbers + ",", 92, break_on_hyphens=False), 8 * " "),
            "    )),",
        ]
    return "\n".join([*lines, "}"])


HEADER = '''\
"""The polynomials of the elementary functions. Written by scripts/fit_polynomials.py."""

import math
from typing import NamedTuple

from fusedsl.ir.dtypes import F32, F64

LOG_2 = math.log(2)
# The first piece is short, so that its product with any exponent is exact.
LOG_2_PIECES = {
    F32: (0.693145751953125, 1.4286068203094173e-06),
    F64: (0.6931471803691238, 1.9082149292705877e-10),
}


class Polynomial(NamedTuple):
    center: float
    coefficients: tuple[float, ...]  # of the powers of the distance from `center`, lowest first


# fmt: off'''

if __name__ == "__main__":
    with mp.workdps(60):
        print(HEADER, *map(table, FITS), sep="\n\n")
