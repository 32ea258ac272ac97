"""Forms of a pad and of an update that XLA's partitioner gets right on sharded arrays.

Where a negative width leaves the shards as large as they were, XLA takes the cropped array for the
whole one, so other readers of the whole array lose its last elements. It cuts a slice correctly.

    pad(x, before=1, after=-2)       ->  pad(x, before=1, after=0)[:-2]

An update of one row should move into the array if it starts outside. But XLA asks each shard
whether it has that row, and none has.

    dynamic_update_slice(x, row, i)  ->  dynamic_update_slice(x, row, clamp(0, i, len(x) - 1))

This uses only JAX's public interface, so it works under any version.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax.numpy as jnp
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


def clamped_starts(x: Any, box: Any, starts: Sequence[Any]) -> list[Any]:
    """Return where `lax.dynamic_update_slice` puts `box` in `x`, in the types of `starts`."""
    axes = zip(starts, x.shape, box.shape, strict=True)
    return [_clamped(start, extent - size) for start, extent, size in axes]


def _clamped(start: Any, last: Any) -> Any:
    dtype = jnp.result_type(start)
    if isinstance(last, Integral):
        last = min(int(last), jnp.iinfo(dtype).max)
    elif dtype.itemsize < 4:  # a wider type holds any symbolic extent
        last = jnp.minimum(last, jnp.iinfo(dtype).max)
    return lax.clamp(jnp.zeros((), dtype), start, jnp.asarray(last, dtype))
