"""What a user declares about the values of a Fusion, beyond how they are computed."""

from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import COMPLEX, NUMBERS
from fusedsl.ir.extent import Scalar, kind_of, may_equal, may_match
from fusedsl.ir.fusion import Assumption, Fusion
from fusedsl.ir.tensor import TensorView


def alias(fusion: Fusion, output: TensorView, overwritten: TensorView) -> None:
    """Write `output` in place, over the input `overwritten`."""
    result = _position(fusion, output, fusion.outputs, "output")
    argument = _position(fusion, overwritten, fusion.inputs, "input")
    if fault := alias_fault(output, overwritten):
        raise FusionError(f"alias: {fault}")
    if result in fusion.aliases or argument in fusion.aliases.values():
        raise FusionError(f"alias: {output.name} or {overwritten.name} has an alias already")
    fusion.aliases[result] = argument


def alias_fault(output: TensorView, overwritten: TensorView) -> str | None:
    if output.dtype in COMPLEX:
        return f"{output.signature} is complex, and is put together outside the kernels"
    if output.dtype == overwritten.dtype and may_match(output.shape, overwritten.shape):
        return None
    return f"{output.signature} does not fit the memory of {overwritten.signature}"


def _position(fusion: Fusion, tensor: Any, among: list[TensorView], role: str) -> int:
    for position, candidate in enumerate(among):
        if candidate is tensor:
            return position
    raise FusionError(f"alias: {tensor!r} is not an {role} of {fusion.name}")


def assume_positive(fusion: Fusion, value: TensorView | Scalar) -> None:
    """Promise that a scalar, or each element of a tensor, is above zero."""
    assume(fusion, Assumption("positive", (value,)))


def assume_non_negative(fusion: Fusion, value: TensorView | Scalar) -> None:
    """Promise that a scalar, or each element of a tensor, is zero or more."""
    assume(fusion, Assumption("non_negative", (value,)))


def assume_equal(fusion: Fusion, first: Scalar | int, second: Scalar | int) -> None:
    """Declare that two extents are equal at every call."""
    assume(fusion, Assumption("equal", (first, second)))


def assume(fusion: Fusion, assumption: Assumption) -> None:
    kind, values = assumption
    if kind == "equal":
        if list(map(kind_of, values)) != [int, int] or not may_equal(*values):
            raise FusionError(f"assume_equal takes two extents that can be equal, not {values}")
    elif kind not in ("positive", "non_negative") or list(map(_has_a_sign, values)) != [True]:
        raise FusionError(f"assume_{kind} takes one real tensor or scalar, not {values}")
    for value in values:
        if isinstance(value, TensorView | Scalar):
            fusion.check_owns(value, f"assume_{kind}")
    fusion.assumptions.append(assumption)


def _has_a_sign(value: Any) -> bool:
    if isinstance(value, TensorView):
        return value.dtype in NUMBERS
    return kind_of(value) in (int, float)
