"""Keeps negative padding, such as the transpose of a pad has, from XLA's partitioner.

Where cropping leaves the shards as large as they were, XLA takes the cropped array for the whole
one, so other readers of the whole array lose its last elements. It cuts a slice correctly.

    pad(x, before=1, after=-2)  ->  pad(x, before=1, after=0)[:-2]

This uses only JAX's public interface, so it works under any version.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from jax import lax


def crops(widths: Sequence[Sequence[Any]]) -> bool:
    return any(_cropped(width) for axis in widths for width in axis)


def pad_then_slice(x: Any, fill: Any, widths: Sequence[Sequence[Any]]) -> Any:
    """Return `lax.pad(x, fill, widths)`, made without a negative width."""
    grown = [(a + _cropped(a), b + _cropped(b), between) for a, b, between in widths]
    padded = lax.pad(x, fill, grown)
    if not crops(widths):
        return padded
    stops = [n - _cropped(after) for n, (_, after, _) in zip(padded.shape, widths, strict=True)]
    return lax.slice(padded, [_cropped(before) for before, _, _ in widths], stops)


def _cropped(width: Any) -> int:
    """Return how many elements `width` takes away. A symbolic one is left as it is."""
    return max(-int(width), 0) if isinstance(width, Integral) else 0
