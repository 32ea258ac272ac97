"""The creation functions of jax.numpy: `full`, `zeros`, `ones`, `arange` and `eye`."""

import math
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import BOOL, COMPLEX, widened
from fusedsl.ir.extent import Scalar, combine, kind_of
from fusedsl.ir.tensor import TensorView
from fusedsl.ops.checks import as_dtype, as_extent, as_shape
from fusedsl.ops.creation import check_fits, iota, is_number
from fusedsl.ops.elementwise import apply, convert, number_as, result_type
from fusedsl.ops.views import broadcast_to


def full(shape: Any, fill_value: Any, dtype: Any = None) -> TensorView:
    """Fill `shape` with a number, or with a tensor that broadcasts to it."""
    dtype = result_type("full", [fill_value]) if dtype is None else as_dtype(dtype)
    if isinstance(fill_value, TensorView):
        return broadcast_to(convert(fill_value, dtype), shape)
    if not is_number(fill_value):
        raise FusionError(f"full takes a number to fill with, not {type(fill_value).__name__}")
    check_fits(fill_value, dtype)
    return number_as(fill_value, dtype, as_shape(shape))


def zeros(shape: Any, dtype: Any = float) -> TensorView:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = float) -> TensorView:
    return full(shape, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> TensorView:
    """Count from `start` to `stop`, which may be integer Scalars if the step is an integer."""
    start, stop = (0, start) if stop is None else (start, stop)
    given = [x.item() if is_number(x) and hasattr(x, "item") else x for x in (start, stop, step)]
    start, stop, step = given
    if not {int, float}.issuperset(map(kind_of, given)) or isinstance(step, Scalar) or step == 0:
        raise FusionError(f"arange takes real numbers and a constant step other than 0: {given}")
    dtype = result_type("arange", given) if dtype is None else as_dtype(dtype)
    if dtype in (BOOL, *COMPLEX):
        raise FusionError(f"arange does not count in {dtype}")
    values = iota((_arange_length(start, stop, step),), 0, widened(dtype))
    if step != 1:
        values = apply("mul", values, step)
    return convert(values if start == 0 else apply("add", values, start), dtype)


def _arange_length(start: Any, stop: Any, step: Any) -> Any:
    if float not in map(kind_of, (start, stop, step)):
        if start == 0 and step == 1 and isinstance(stop, Scalar):
            return stop  # the very same extent, which then needs no check at the call
        return combine("max", -((start - stop) // step), 0)
    if isinstance(steps := (stop - start) / step, Scalar) or not math.isfinite(steps):
        raise FusionError(f"arange cannot count from {start} to {stop} in steps of {step}")
    return max(math.ceil(steps), 0)


def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> TensorView:
    shape, index = as_shape((N, N if M is None else M)), as_dtype(int)
    diagonal = iota(shape, 1, index) - iota(shape, 0, index)
    return convert(apply("eq", diagonal, as_extent(k)), as_dtype(dtype))
