"""Tensors that have no operands: constants and iotas."""

from sys import float_info
from typing import Any

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import INTEGERS, PART_OF, DType
from fusedsl.ir.extent import Scalar, Shape, kind_of
from fusedsl.ir.nodes import ExtentOp, FullOp, IotaOp, Literal
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.checks import DTYPES
from fusedsl.ops.views import from_parts


def is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype in DTYPES
    return kind_of(value) is not None


def constant(value: Any, dtype: DType, shape: Shape = ()) -> TensorView:
    """Fill `shape` with a number, or with a real Scalar that depends only on argument shapes."""
    if dtype in PART_OF:
        real, imag = (value, 0) if isinstance(value, Scalar) else (np.real(value), np.imag(value))
        return from_parts(*(constant(part, PART_OF[dtype], shape) for part in (real, imag)))
    if isinstance(value, Scalar):
        return define(ExtentOp((), value, shape, dtype))[0]
    return define(FullOp((), Literal.of(value, dtype), shape))[0]


def iota(shape: Shape, axis: int, dtype: DType) -> TensorView:
    return define(IotaOp((), shape, axis, dtype))[0]


def check_fits(value: Any, dtype: DType) -> None:
    if isinstance(value, complex | np.complexfloating) and dtype not in PART_OF:
        raise FusionError(f"{value} does not fit in {dtype}")
    if isinstance(value, int):
        # As in JAX, an integer reaches the other types by way of a Python float.
        limits = np.iinfo(dtype) if dtype in INTEGERS else None
        low, high = (limits.min, limits.max) if limits else (-float_info.max, float_info.max)
        if not low <= value <= high:
            raise FusionError(f"{value} does not fit in {dtype}")
