"""The true values of the elementary functions, in a wider type than their arguments'."""

import ctypes
import ctypes.util
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from fusedsl.ir.dtypes import F64

Reference = Callable[..., np.ndarray]

LONG_DOUBLE_IS_WIDER = np.finfo(np.longdouble).nmant > np.finfo(np.float64).nmant + 8
_C_MATH = ctypes.CDLL(ctypes.util.find_library("m"))


class _LongDouble(ctypes.c_longdouble):
    """A long double that ctypes leaves alone. It would round a plain one to a Python float."""


def _error_function(name: str) -> Reference:
    """Return SciPy's function, with the C library's for float64 values in long double."""
    wide = ctypes.CFUNCTYPE(_LongDouble, ctypes.c_longdouble)((f"{name}l", _C_MATH))

    def function(x: np.ndarray) -> np.ndarray:
        if x.dtype == F64:
            return getattr(special, name)(x)
        return np.frombuffer(b"".join(map(wide, x.astype(F64).tolist())), np.longdouble)

    return function


_erf, _erfc = _error_function("erf"), _error_function("erfc")


def _erf_inv(x: np.ndarray) -> np.ndarray:
    """Refine SciPy's result by one step of Newton's method."""
    size = abs(x)
    root = special.erfinv(size.astype(F64)).astype(x.dtype)
    small, large = size < 0.5, (size >= 0.5) & (size < 1)
    excess = np.zeros_like(x)
    excess[small] = _erf(root[small]) - size[small]
    excess[large] = (1 - size[large]) - _erfc(root[large])
    step = excess * np.exp(root * root) * (np.sqrt(np.pi) / 2)
    return np.copysign(np.where(size < 1, root - step, root), x)


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return x ** y. Zero and infinity avoid glibc's powl, which is wrong for y = -2^63."""
    is_ordinary = np.isfinite(x) & (x != 0)
    return np.where(is_ordinary, np.power(x, y), np.power(x.astype(F64), y.astype(F64)))


REFERENCES: dict[str, Reference] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "pow": _power,
    "logistic": special.expit,
    "tanh": np.tanh,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "erf": _erf,
    "erfc": _erfc,
    "erf_inv": _erf_inv,
}


def true_values(name: str, arguments: Sequence[np.ndarray]) -> np.ndarray:
    """Return the values in long double for float64, and otherwise in float64."""
    wide = np.longdouble if arguments[0].dtype == F64 else F64
    with np.errstate(all="ignore"):
        # The sum quiets a signalling NaN, which C's pow treats apart and JAX's does not.
        return REFERENCES[name](*(x.astype(wide) + -0.0 for x in arguments))
