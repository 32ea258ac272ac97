"""What a user declares about the values of a Fusion, beyond how they are computed."""

from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.extent import may_equal
from fusedsl.ir.fusion import Fusion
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
    fits = output.dtype == overwritten.dtype and output.ndim == overwritten.ndim
    if fits and all(map(may_equal, output.shape, overwritten.shape)):
        return None
    return f"{output.signature} does not fit the memory of {overwritten.signature}"


def _position(fusion: Fusion, tensor: Any, among: list[TensorView], role: str) -> int:
    for position, candidate in enumerate(among):
        if candidate is tensor:
            return position
    raise FusionError(f"alias: {tensor!r} is not an {role} of {fusion.name}")
