"""An array with an error bound for each element: what the numerical promise allows it to be."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import F16, FLOATS, DType


class Estimate(NamedTuple):
    """An `error` of zero demands the very bits of `value`, and an infinite one allows anything."""

    value: Any  # a NumPy array, or JAX's if it holds keys
    error: np.ndarray  # float64, for each element

    @property
    def is_exact(self) -> bool:
        return not self.error.any()

    @property
    def unknown(self) -> np.ndarray:
        return np.isinf(self.error)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the least and greatest allowed arrays. For an unknown float: NaN and 0."""
        value, dtype = self.value, self.value.dtype
        if dtype not in FLOATS:
            low, high = (dtype.type(end(dtype)) for end in (dtypes.lowest, dtypes.highest))
            return np.where(self.unknown, low, value), np.where(self.unknown, high, value)
        low, high = (
            np.where(self.error == 0, value, np.where(self.unknown, odd, end).astype(dtype))
            for odd, end in ((np.nan, as_f64(value) - self.error), (0, as_f64(value) + self.error))
        )
        return low, high


def as_f64(value: Any) -> np.ndarray:
    return np.asarray(value, np.float64)


def flush_limit(dtype: DType) -> float:
    """Return the size below which a number may be flushed. No float16 is subnormal in float32."""
    return 0.0 if dtype == F16 else float(jnp.finfo(dtype).tiny)


def exactly(value: Any) -> Estimate:
    return within(value, np.zeros(value.shape))


def within(value: Any, error: np.ndarray) -> Estimate:
    """Build an Estimate. An error that is NaN, or of a value that is not finite, allows all."""
    if value.dtype not in FLOATS:
        return Estimate(value, np.where(error == 0, 0.0, np.inf))
    size, least = np.abs(as_f64(value)), flush_limit(value.dtype)
    error = np.where((size > 0) & (size < least), np.maximum(error, least), error)
    return Estimate(value, np.where((error == 0) | np.isfinite(error + size), error, np.inf))


def widest_gap(value: np.ndarray, others: Iterable[np.ndarray]) -> np.ndarray:
    """Return the least error of `value` that allows each of `others`."""
    error = np.zeros(value.shape)
    for other in others:
        gap: Any = np.inf
        if value.dtype in FLOATS:  # the two zeros are near, but not the same
            least = float(jnp.finfo(value.dtype).tiny)
            gap = np.maximum(np.abs(as_f64(other) - as_f64(value)), least)
        error = np.maximum(error, np.where(same_bits(value, other), 0, gap))
    return error


def same_bits(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compare element by element. The two zeros differ, and all NaNs are alike."""
    if a.dtype not in FLOATS:
        return np.asarray(a == b)
    a, b = as_f64(a), as_f64(b)
    return ((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b))


@np.errstate(all="ignore")
def difference(actual: Any, expected: Estimate) -> str | None:
    """Say where `actual` leaves the estimate, or return None if it does not."""
    value, error = expected
    if (actual.dtype, actual.shape) != (value.dtype, value.shape):
        return f"it is {actual.dtype}{list(actual.shape)}, not {value.dtype}{list(value.shape)}"
    if value.dtype not in dtypes.ALL:  # no kernel writes it
        return None
    actual = np.asarray(actual)
    is_right = same_bits(actual, value) | expected.unknown
    if value.dtype in FLOATS:
        low, high = map(as_f64, expected.bounds())
        is_right |= (error > 0) & (low <= as_f64(actual)) & (as_f64(actual) <= high)
    if is_right.all():
        return None
    first = tuple(map(int, np.argwhere(~is_right)[0]))
    margin = f" ± {error[first]:.2g}" if error[first] else ""
    return (
        f"{np.count_nonzero(~is_right)} of {value.size} elements differ, first at {list(first)}: "
        f"{actual[first]!s}, where JAX has {value[first]!s}{margin}"
    )
