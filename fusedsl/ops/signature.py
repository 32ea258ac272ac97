"""Declaring a Fusion's arguments and results: `fusion.input`, `.scalar` and `.output`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.extent import KINDS, Scalar
from fusedsl.ir.fusion import Fusion, TensorType, is_free_name
from fusedsl.ir.tensor import TensorView, add_input
from fusedsl.ops.checks import as_dtype, as_shape, as_tensor


def declare_input(fusion: Fusion, shape: Sequence[Any], dtype: Any) -> TensorView:
    """Add an array argument. An extent is an integer, None for any, or an integer Scalar."""
    if not np.iterable(shape):
        raise FusionError(f"an input's shape is a tuple, such as (None, 8), not {shape!r}")
    with fusion.container.all_or_nothing():
        extents = as_shape([Scalar(fusion) if n is None else n for n in shape], fusion=fusion)
        return add_input(fusion, TensorType(extents, as_dtype(dtype)))


def declare_scalar(fusion: Fusion, kind: type, name: str | None = None) -> Scalar:
    """Add a bool, int, float or complex argument. With a name, it can be passed by keyword."""
    if not any(kind is known for known in KINDS):
        raise FusionError(f"a scalar's kind is bool, int, float or complex, not {kind!r}")
    if name is not None:
        if not isinstance(name, str) or not name.isidentifier():
            raise FusionError(f"a scalar's name must be an identifier, not {name!r}")
        if not is_free_name(name) or any(name == other.name for other in fusion.container):
            raise FusionError(f"the name {name!r} is taken")
    scalar = Scalar(fusion, None, kind, add_input(fusion, TensorType((), as_dtype(kind))))
    scalar.name = name or scalar.name
    return scalar


def declare_outputs(fusion: Fusion, *tensors: TensorView) -> None:
    """Make `tensors` the next results."""
    for tensor in tensors:
        fusion.check_owns(as_tensor(tensor, "output"), "output")
    fusion.outputs += tensors
