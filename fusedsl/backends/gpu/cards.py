"""Decides which GPU back end can serve a card, with the JAX that is installed."""

import functools
import importlib.util

from fusedsl.errors import Refusal
from fusedsl_primitives import Card

H100 = Card("NVIDIA H100", "9.0")  # what is compiled for where JAX names no card
INSTALL_TRITON = "install a JAX that has Pallas's Triton back end, such as 0.12.1"

_LEAST_CAPABILITY = {"triton": 8.0, "mosaic": 9.0}
_TITLES = {"triton": "Triton", "mosaic": "Mosaic GPU"}


@functools.cache
def has_triton() -> bool:
    """Tell whether this JAX still has Pallas's Triton back end."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def why_unserved(backend: str, card: Card) -> Refusal | None:
    """Return the reason why `backend` cannot compile for `card`, or None if it can."""
    if (capability := card.capability) is None:
        return Refusal(f"there is no back end for the {card.name}", "run on a CPU or NVIDIA's GPUs")
    if capability >= (least := _LEAST_CAPABILITY[backend]):
        return None
    reason = f"{_TITLES[backend]} needs compute capability {least}"
    reason += f", and the {card.name} has {capability}"
    if capability < _LEAST_CAPABILITY["triton"]:
        return Refusal(reason, "run on a CPU or a newer card")
    if has_triton():
        return Refusal(reason, "pass backend='triton', which serves this card")
    return Refusal(reason, INSTALL_TRITON)
