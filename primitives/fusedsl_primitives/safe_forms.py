"""Forms of JAX's operations that XLA's partitioner gets right on sharded arrays.

It gives wrong elements, or aborts, for some operations that move data between shards. So in a fused
function that XLA will partition, each of those is replaced by an equal one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.inlining import inline
from fusedsl_primitives.jaxprs import bind, replay, source_of
from fusedsl_primitives.sites import bind_on_mesh, is_partial_sum, off_mesh, retype

_XLA_SCATTERS_PADDING = jax.__version_info__ < (0, 12, 1)
# The update that changes nothing, from the least and the greatest value of its type.
_IDENTITIES: dict[str, Callable[[Any, Any], Any]] = {
    "scatter-add": lambda least, greatest: -0.0,
    "scatter-sub": lambda least, greatest: 0,
    "scatter-mul": lambda least, greatest: 1,
    "scatter-min": lambda least, greatest: greatest,
    "scatter-max": lambda least, greatest: least,
}


def run_in_safe_forms(
    devices: int, program: Callable[..., Sequence[Any]], *operands: Any
) -> list[Any]:
    """Run `program`, with the operations that it leaves to XLA in their safe forms."""
    jaxpr, consts = inline(jax.make_jaxpr(program)(*operands), calls=())
    rules = _RULES | dict.fromkeys(_IDENTITIES, partial(_with_even_updates, devices))

    def bind_safely(eqn: JaxprEqn, *operands: Any) -> list[Any]:
        rule = rules.get(builtin_name(eqn))
        if rule is None or any(is_partial_sum(atom.aval) for atom in eqn.invars):
            return bind(eqn, *operands)
        # On a mesh, JAX would refuse an array in between whose shards are uneven.
        plain = retype(operands, [off_mesh(atom.aval) for atom in eqn.invars])
        with source_of(eqn):
            return retype([rule(eqn, *plain)], [eqn.outvars[0].aval])

    return replay(jaxpr, *consts, *operands, apply=bind_safely)


def _pad_in_steps(eqn: JaxprEqn, x: Any, fill: Any) -> Any:
    """Pad the interior, then the edges, and then crop.

    XLA misplaces elements if one pad has interior and edges. If one crops, it may hand the
    cropped array to the other readers of `x`.

    pad(x, before=1, after=-2, between=1)  ->  pad(pad(x, between=1), before=1)[:-2]
    """
    widths = eqn.params["padding_config"]
    if not any(_crop_of(before) or _crop_of(after) or step for before, after, step in widths):
        return _bind_retyped(eqn, x, fill)
    if any(step for _, _, step in widths):
        x = lax.pad(x, fill, [(0, 0, step) for _, _, step in widths])
    x = lax.pad(x, fill, [(a + _crop_of(a), b + _crop_of(b), 0) for a, b, _ in widths])
    stops = [n - _crop_of(after) for n, (_, after, _) in zip(x.shape, widths, strict=True)]
    return lax.slice(x, [_crop_of(before) for before, _, _ in widths], stops)


def _crop_of(width: Any) -> int:
    """Return how many elements `width` takes away. A symbolic one is left as it is."""
    return max(-int(width), 0) if isinstance(width, Integral) else 0


def _slice_then_stride(eqn: JaxprEqn, x: Any) -> Any:
    """Stride only from the first element to the last, or XLA may read from the wrong shard.

    x[1:9:3]  ->  x[1:8][::3]
    """
    starts, strides = eqn.params["start_indices"], eqn.params["strides"]
    result: Any = eqn.outvars[0].aval
    if not strides or all(stride == 1 for stride in strides) or result.size == 0:
        return _bind_retyped(eqn, x)
    axes = list(zip(starts, result.shape, strides, strict=True))
    span = lax.slice(x, starts, [start + (count - 1) * stride + 1 for start, count, stride in axes])
    steps = [1 if count == 1 else stride for _, count, stride in axes]
    return lax.slice(span, [0] * x.ndim, span.shape, steps)


def _with_clamped_starts(eqn: JaxprEqn, x: Any, *rest: Any) -> Any:
    """Clamp for XLA, which drops an update that starts in no shard, and misplaces such a slice.

    dynamic_update_slice(x, row, i)  ->  dynamic_update_slice(x, row, clamp(0, i, len(x) - 1))
    """
    boxes, starts = rest[: len(rest) - x.ndim], rest[len(rest) - x.ndim :]
    sizes = boxes[0].shape if boxes else eqn.params["slice_sizes"]
    axes = zip(starts, x.shape, sizes, strict=True)
    return _bind_retyped(eqn, x, *boxes, *(_clamp_start(i, n - size) for i, n, size in axes))


def _clamp_start(start: Any, last: Any) -> Any:
    start = _widen_index(jnp.asarray(start))
    if isinstance(last, Integral):
        last = min(int(last), jnp.iinfo(start.dtype).max)
    return lax.clamp(jnp.zeros_like(start), start, jnp.asarray(last, start.dtype))


def _with_wide_indices(eqn: JaxprEqn, x: Any, indices: Any, *updates: Any) -> Any:
    """Widen indices of 8 or 16 bits, on which XLA aborts.

    gather(x, i)  ->  gather(x, int32(i))
    """
    return _bind_retyped(eqn, x, _widen_index(indices), *updates)


def _with_even_updates(devices: int, eqn: JaxprEqn, x: Any, indices: Any, updates: Any) -> Any:
    """Give every device as many updates. XLA would fill uneven shards up, and scatter the filling.

    x.at[i].add(y)  ->  x.at[pad(i.ravel(), 0)].add(pad(y.ravel(), -0.0))
    """
    numbers = eqn.params["dimension_numbers"]
    paired = numbers.scatter_indices_batching_dims
    free = [axis for axis in range(indices.ndim - 1) if axis not in paired]
    counts = [indices.shape[axis] for axis in free]
    is_static = all(isinstance(count, Integral) for count in counts)
    may_be_uneven = is_static and any(count % devices for count in counts) and x.size != 0
    if not (_XLA_SCATTERS_PADDING and may_be_uneven):
        return _with_wide_indices(eqn, x, indices, updates)

    def as_even_rows(array: Any, axes: Sequence[int], fill: Any) -> Any:
        array = jnp.moveaxis(array, [axes[n] for n in (*free, *paired)], range(len(axes)))
        rows = array.reshape(math.prod(counts), *array.shape[len(free) :])
        widths = [(0, -len(rows) % devices, 0), *[(0, 0, 0)] * (rows.ndim - 1)]
        return lax.pad(rows, np.array(fill).astype(rows.dtype), widths)

    scattered = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    identity = _IDENTITIES[eqn.primitive.name](*_extremes(updates.dtype))
    indices = as_even_rows(_widen_index(indices), range(indices.ndim - 1), 0)
    updates = as_even_rows(updates, scattered, identity)
    numbers = numbers._replace(
        update_window_dims=tuple(range(1 + len(paired), updates.ndim)),
        scatter_indices_batching_dims=tuple(range(1, 1 + len(paired))),
    )
    changes = {"dimension_numbers": numbers, "indices_are_sorted": False, "unique_indices": False}
    return bind(eqn.replace(params=eqn.params | changes), x, indices, updates)[0]


def _extremes(dtype: Any) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype == jnp.bool_ else (-np.inf, np.inf)


def _bind_retyped(eqn: JaxprEqn, *operands: Any) -> Any:
    """Apply `eqn` to operands off the mesh, whose dtypes may not be those that it had."""
    pairs = zip(eqn.invars, operands, strict=True)
    invars: list[Any] = [Var(atom.aval.update(dtype=jax.typeof(x).dtype)) for atom, x in pairs]
    return bind_on_mesh(eqn.replace(invars=invars), *operands)[0]


def _widen_index(index: Any) -> Any:
    return index.astype(jnp.int32) if index.dtype.itemsize < 4 else index


_RULES: dict[str, Callable[..., Any]] = {
    "pad": _pad_in_steps,
    "slice": _slice_then_stride,
    "dynamic_slice": _with_clamped_starts,
    "dynamic_update_slice": _with_clamped_starts,
    "gather": _with_wide_indices,
    "scatter": _with_wide_indices,
}
