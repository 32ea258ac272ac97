"""The values that a call gives to the scalars of a Fusion."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.extent import KINDS, Scalar, kind_of, value_of
from fusedsl.ir.fusion import Fusion

Bound = dict[Scalar, Any]


def bind(fusion: Fusion, arguments: Sequence[Any]) -> Bound:
    """An argument is a shape, or has one. A scalar is bound only if it is a Python number."""
    if len(arguments) != len(fusion.inputs):
        count = len(fusion.inputs)
        raise FusionError(f"{fusion.name} takes {count} arguments, not {len(arguments)}")
    shapes = [tuple(x) if isinstance(x, tuple | list) else np.shape(x) for x in arguments]
    given = dict(zip(fusion.inputs, arguments, strict=True))
    bound: Bound = {}
    for scalar in fusion.container.of(Scalar):
        if scalar.source is not None and kind_of(given[scalar.source]) in KINDS:
            bound[scalar] = _number(fusion, scalar, given[scalar.source])
    for number, (tensor, shape) in enumerate(zip(fusion.inputs, shapes, strict=True)):
        for extent, size in zip(tensor.shape, shape, strict=False):
            if isinstance(extent, Scalar) and extent.formula is None and extent.source is None:
                bound.setdefault(extent, size)
        expected = known(tensor.shape, bound) if len(shape) == tensor.ndim else tensor.shape
        if expected != shape:
            raise FusionError(
                f"argument {number} of {fusion.name} has shape {shape}, not {expected}"
            )
    return bound


def _number(fusion: Fusion, scalar: Scalar, value: Any) -> Any:
    if KINDS.index(kind_of(value)) > KINDS.index(scalar.kind):  # type: ignore[arg-type]
        raise FusionError(f"{scalar} of {fusion.name} is {value!r}, not {scalar.kind.__name__}")
    return scalar.kind(value)


def known(numbers: Sequence[Any], bound: Bound) -> tuple[Any, ...]:
    try:
        return tuple(value_of(number, bound) for number in numbers)
    except KeyError as error:
        raise FusionError(f"{error.args[0]} is an extent, so pass it as a Python int") from None
    except ZeroDivisionError:
        raise FusionError(f"at these shapes, {list(numbers)} divides by zero") from None
