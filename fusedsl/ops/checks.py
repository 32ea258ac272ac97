"""Checks of the arguments that many operations share."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import DType
from fusedsl.ir.extent import Extent, Scalar, Shape
from fusedsl.ir.fusion import Fusion, active_fusion
from fusedsl.ir.tensor import TensorView

Axes = int | Sequence[int] | None
Function = TypeVar("Function", bound=Callable[..., Any])

DTYPES = (*dtypes.ALL, *dtypes.COMPLEX)


def operation(function: Function) -> Function:
    """Make `function` take only the active Fusion's values, and add none to it if it fails."""

    @functools.wraps(function)
    def check_and_call(*args: Any, **kwargs: Any) -> Any:
        fusion = active_fusion()
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, TensorView | Scalar):
                fusion.check_owns(argument, function.__name__.rstrip("_"))
        with fusion.container.all_or_nothing():
            return function(*args, **kwargs)

    return cast(Function, check_and_call)


def as_tensor(value: Any, operation: str) -> TensorView:
    if not isinstance(value, TensorView):
        raise FusionError(
            f"{operation} takes a TensorView, not {type(value).__name__}: "
            "pass arrays in through fusion.input"
        )
    return value


def as_dtype(dtype: Any, among: Sequence[DType] = DTYPES) -> DType:
    """Return the dtype that `dtype` names. As in JAX, 64 bits narrow unless x64 is enabled."""
    try:
        known = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    except TypeError:
        known = None
    if known is None or known not in among:
        raise FusionError(f"dtype must be one of {', '.join(map(str, among))}, not {dtype!r}")
    return known


def as_integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise FusionError(f"{what} must be an integer, not {value!r}") from None


def as_tuple(given: Any) -> tuple[Any, ...]:
    """Return the items of a sequence, or a single value as a tuple of one."""
    return tuple(given) if np.iterable(given) else (given,)


def as_extent(value: Any, fusion: Fusion | None = None) -> Extent:
    """Return an integer, or a symbolic extent of `fusion`, which is by default the active one."""
    if not isinstance(value, Scalar):
        return as_integer(value, "an extent")
    (fusion or active_fusion()).check_owns(value, "an extent")
    if value.kind is not int:
        raise FusionError(f"an extent must be an integer, not the {value.kind.__name__} {value}")
    return value


def as_shape(shape: Any, least: int = 0, fusion: Fusion | None = None) -> Shape:
    extents = tuple(as_extent(extent, fusion) for extent in as_tuple(shape))
    if any(isinstance(n, int) and n < least for n in extents):
        raise FusionError(f"the shape {extents} has a negative extent")
    return extents


def as_axis(axis: Any, ndim: int) -> int:
    if not -ndim <= (number := as_integer(axis, "an axis")) < ndim:
        raise FusionError(f"axis {axis} is out of range for a tensor of {ndim} dimensions")
    return number % ndim


def as_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Return non-negative axes, in the order given. None means all of them."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple(as_axis(axis, ndim) for axis in as_tuple(axes))
    if len(set(found)) != len(found):
        raise FusionError(f"the axes {axes} name one axis twice")
    return found
