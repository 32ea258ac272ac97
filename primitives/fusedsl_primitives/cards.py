"""Finding the graphics card that JAX is compiling for."""

import importlib
import importlib.util
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax


class Card(NamedTuple):
    name: str
    architecture: str  # such as "8.0" or "9.0a", or another maker's "gfx942"

    @property
    def capability(self) -> float | None:
        """Return NVIDIA's compute capability, or None for another maker's card."""
        number = re.match(r"\d+\.\d+", self.architecture)
        return float(number[0]) if number else None


def find_card(devices: Sequence[Any]) -> Card | None:
    """Return the card among a client's `devices` that is compiled for, or None if JAX cannot tell.

    An abstract device in the current mesh comes first, as it does for Pallas, and then the default
    device. Lowering is not told which of a client's devices will run the program.
    """
    candidates = (jax.default_device.value, *devices)
    cards = [
        Card(device.device_kind, str(device.compute_capability))
        for device in candidates
        if hasattr(device, "compute_capability")
    ]
    if (abstract := jax.sharding.get_abstract_mesh().abstract_device) is None:
        return next(iter(cards), None)
    name = abstract.device_kind
    return next((card for card in cards if card.name == name), None) or _look_up(name)


def _look_up(name: str) -> Card | None:
    """Ask JAX's table of cards about the abstract device. JAX 0.10 has no such table."""
    if importlib.util.find_spec("jax._src.gpu_info") is None:
        return None
    try:
        return Card(name, importlib.import_module("jax._src.gpu_info").get_gpu_info().arch_name)
    except ValueError:  # it is no card that the table has
        return None
