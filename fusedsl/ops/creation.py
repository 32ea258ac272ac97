"""Tensors made from nothing."""

from sys import float_info
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import INTEGERS, DType
from fusedsl.ir.extent import Extent, Scalar, Shape
from fusedsl.ir.nodes import ExtentOp, FullOp, IotaOp, Literal
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.checks import as_dtype, as_extent, as_shape


def is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype in dtypes.ALL
    return isinstance(value, bool | int | float | Scalar)


def constant(value: Any, dtype: DType, shape: Shape = ()) -> TensorView:
    if isinstance(value, Scalar):
        as_extent(value)  # which checks whose it is
        return define(ExtentOp((), value, shape, dtype))[0]
    return define(FullOp((), Literal.of(value, dtype), shape))[0]


def iota(shape: Shape, axis: int, dtype: DType) -> TensorView:
    return define(IotaOp((), shape, axis, dtype))[0]


def full(shape: Any, fill_value: Any, dtype: Any = None) -> TensorView:
    if not is_number(fill_value):
        raise FusionError(f"full takes a number to fill with, not {type(fill_value).__name__}")
    if dtype is None:
        dtype = int if isinstance(fill_value, Scalar) else jnp.result_type(fill_value)
    check_fits(fill_value, as_dtype(dtype))
    return constant(fill_value, as_dtype(dtype), as_shape(shape))


def check_fits(value: Any, dtype: DType) -> None:
    if isinstance(value, int):
        # As in JAX, an integer reaches the other types by way of a Python float.
        limits = np.iinfo(dtype) if dtype in INTEGERS else None
        low, high = (limits.min, limits.max) if limits else (-float_info.max, float_info.max)
        if not low <= value <= high:
            raise FusionError(f"{value} does not fit in {dtype}")


def arange(stop: Extent, *, dtype: Any = int) -> TensorView:
    return iota(as_shape((stop,)), 0, as_dtype(dtype))
