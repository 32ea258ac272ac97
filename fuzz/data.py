"""Seeded arrays of several kinds."""

from typing import Any

import jax.numpy as jnp
import numpy as np

KINDS = ("normal", "positive", "whole", "offset", "wide", "special", "extreme")


def draw_array(shape: tuple[int, ...], dtype: str, kind: str, seed: int) -> np.ndarray:
    """Draw an array of one of `KINDS`, or of "below 7": indices, of which a few miss 0 to 6."""
    generator, type_ = np.random.default_rng(seed), jnp.dtype(dtype)
    if type_ == np.bool_:
        return np.asarray(generator.random(shape) < (0.9 if kind == "positive" else 0.5))
    is_float = jnp.issubdtype(type_, jnp.floating)
    with np.errstate(all="ignore"):
        usual = (_floats if is_float else _integers)(generator, shape, type_, kind)
        values = np.asarray(usual).astype(type_)
    if kind in ("special", "extreme") or kind.startswith("below"):
        share = 0.6 if kind == "extreme" else min(0.1, 3 / max(values.size, 1))
        specials = generator.choice(special_values(type_), shape)
        values = np.where(generator.random(shape) < share, specials, values)
    return values


def special_values(dtype: Any) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.integer):
        least, most, bits = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max, 8 * dtype.itemsize
        ends = [0, 1, 2, bits - 1, bits, least, least + 1, most, most - 1, most // 2 + 1]
        return np.array([*ends, -1 if least else most], dtype)
    limits = jnp.finfo(dtype)
    sizes = [0.0, 0.0, 0.5, 1.0, 2.5, np.inf, np.inf, float(limits.max), float(limits.tiny)]
    return np.array([*sizes, *(-size for size in sizes), np.nan, np.nan]).astype(dtype)


def _floats(generator: np.random.Generator, shape: tuple[int, ...], dtype: Any, kind: str) -> Any:
    normal = generator.standard_normal(shape)
    match kind:
        case "positive":
            return np.abs(normal) + 0.25
        case "whole":  # with many ties and zeros
            return np.round(2 * normal)
        case "offset":  # a mean that dwarfs the spread
            return normal + 100
        case "wide":
            return normal * 2.0 ** generator.integers(-12, 13, shape)
    return normal


def _integers(generator: np.random.Generator, shape: tuple[int, ...], dtype: Any, kind: str) -> Any:
    if kind.startswith("below"):
        extent = int(kind.split()[1])
        return generator.integers(-1 - extent // 8, extent + 1 + extent // 8, shape)
    if kind in ("positive", "whole"):
        return generator.integers(1 if kind == "positive" else -4, 6, shape)
    limits = jnp.iinfo(dtype)
    return generator.integers(limits.min, limits.max, shape, dtype, endpoint=True)
