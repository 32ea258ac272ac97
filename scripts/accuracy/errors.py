"""How far a result is from the right one, and how far it may be."""

import jax.numpy as jnp
import numpy as np

from fusedsl.ir.dtypes import F32, F64, FLOATS, HALVES, DType, widened

PROMISED_ULP = 4


def allowed_ulp(dtype: DType) -> float:
    """Return the promised bound. 16-bit floats round a float32 result, which is much finer."""
    share = float(jnp.finfo(F32).eps) / float(jnp.finfo(dtype).eps)
    return 0.5 + PROMISED_ULP * share if dtype in HALVES else PROMISED_ULP


def least_unflushed(dtype: DType) -> float:
    """Return the least size that may not flush. Float16's subnormals are normal in float32."""
    return float(jnp.finfo(widened(dtype)).tiny)


def may_flush(x: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        size = abs(x.astype(F64))
        return (size > 0) & (size < least_unflushed(x.dtype))


def flushed(x: np.ndarray) -> np.ndarray:
    return np.where(may_flush(x), np.copysign(np.zeros_like(x), x), x)


def same_bits(actual: np.ndarray, expected: np.ndarray, signed_nans: bool = False) -> np.ndarray:
    """Compare bits, apart from the payload of a NaN and a subnormal's flushing to zero."""
    unsigned = f"u{actual.itemsize}"
    same = actual.view(unsigned) == expected.view(unsigned)
    if actual.dtype not in FLOATS or same.all():
        return same
    with np.errstate(invalid="ignore"):
        a, b = actual.astype(F64), expected.astype(F64)
    same_sign = np.signbit(a) == np.signbit(b)
    vanished = (np.maximum(abs(a), abs(b)) < least_unflushed(actual.dtype)) & ((a == 0) | (b == 0))
    nans = np.isnan(a) & np.isnan(b)
    return same | (vanished & same_sign) | (nans & same_sign if signed_nans else nans)


def ulps(actual: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Return the error in ulp of the true value. A wrong sign or special value is infinite.

    An overflow stands for any number past the largest, and a zero for any that may flush.
    """
    info, one = jnp.finfo(actual.dtype), true.dtype.type(1)
    with np.errstate(all="ignore"):
        wide, size = actual.astype(true.dtype), abs(true)
        meant = np.where(wide == 0, np.minimum(size, least_unflushed(actual.dtype)), abs(wide))
        meant = np.where(np.isinf(wide), np.maximum(size, np.ldexp(one, info.maxexp)), meant)
        last_place = np.maximum(np.frexp(size)[1] - 1, info.minexp) - info.nmant
        error = np.ldexp(abs(meant - size), -last_place).astype(F64)
        is_special = ~np.isfinite(true) | (true == 0) | np.isnan(wide)
        error = np.where(is_special, np.where(wide == true, 0, np.inf), error)
    error[np.signbit(wide) != np.signbit(true)] = np.inf
    error[np.isnan(wide) & np.isnan(true)] = 0
    return error
