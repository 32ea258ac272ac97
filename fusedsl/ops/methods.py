"""Gives TensorView its operators and Fusion its inputs and outputs, which the IR cannot import."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.base import TensorType
from fusedsl.ir.extent import Scalar
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.tensor import TensorView, add_input
from fusedsl.ops import elementwise, reductions, views
from fusedsl.ops.checks import as_dtype, as_shape, as_tensor

_BINARY: dict[str, Callable[..., TensorView]] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "pow": elementwise.power,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
}
_METHODS: dict[str, Any] = {
    "__neg__": elementwise.negative,
    "__abs__": elementwise.absolute,
    "__invert__": elementwise.invert,
    "__eq__": elementwise.equal,  # so the compiler finds tensors in sets, never in lists
    "__ne__": elementwise.not_equal,
    "__lt__": elementwise.less,
    "__le__": elementwise.less_equal,
    "__gt__": elementwise.greater,
    "__ge__": elementwise.greater_equal,
    "astype": elementwise.astype,
    "T": property(views.transpose),
    "sum": reductions.sum_,
    "max": reductions.max_,
    "min": reductions.min_,
    "mean": reductions.mean,
    "var": reductions.var,
}


def _reflected(function: Callable[..., TensorView]) -> Callable[..., TensorView]:
    return lambda right, left: function(left, right)


def _input(fusion: Fusion, shape: Sequence[Any], dtype: Any) -> TensorView:
    """A new argument. An extent is an integer, None for any, or another input's extent."""
    if not np.iterable(shape):
        raise FusionError(f"an input's shape is a tuple, such as (None, 8), not {shape!r}")
    extents = as_shape([Scalar(fusion) if n is None else n for n in shape], fusion=fusion)
    return add_input(fusion, TensorType(extents, as_dtype(dtype)))


def _output(fusion: Fusion, *tensors: TensorView) -> None:
    """Make `tensors` the next results."""
    for tensor in tensors:
        if as_tensor(tensor, "output").fusion is not fusion:
            raise FusionError(f"output: {tensor.signature} belongs to another Fusion")
    fusion.outputs += tensors


def install() -> None:
    for name, function in _BINARY.items():
        setattr(TensorView, f"__{name}__", function)
        setattr(TensorView, f"__r{name}__", _reflected(function))
    for name, method in _METHODS.items():
        setattr(TensorView, name, method)
    for name, method in {"input": _input, "output": _output}.items():
        setattr(Fusion, name, method)
