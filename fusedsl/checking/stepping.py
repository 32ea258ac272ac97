"""Running one equation in JAX, on NumPy arrays, in its own types or in float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from fusedsl.checking.estimates import same_bits, wide
from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import ALL, F64, FLOATS, DType
from fusedsl_primitives import bind, open_jaxpr
from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.sites import without_mesh

CHUNK = 8192  # JAX compiles an operation for each shape, so elementwise ones get just this one

# The host has whole arrays, so these operations change nothing and these parameters do not apply.
PLACEMENTS = ("pvary", "reshard", "sharding_constraint")
_ON_MESH = ("out_sharding", "sharding")


def _broadcast(x: Any, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Any:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _slice(x: Any, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[(*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)]


def _reshape(x: Any, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _pad(x: Any, filler: Any, padding_config: Any) -> Any:
    """XLA's own aborts the process on some arrays of bfloat16."""
    for axis, (low, high, interior) in enumerate(padding_config):
        places = low + np.arange(x.shape[axis]) * (interior + 1)
        extent = low + high + max(x.shape[axis] * (interior + 1) - interior, 0)
        is_inside, rows = (places >= 0) & (places < extent), np.moveaxis(x, axis, 0)
        padded = np.full((extent, *rows.shape[1:]), filler, x.dtype)
        padded[places[is_inside]] = rows[is_inside]
        x = np.moveaxis(padded, 0, axis)
    return x


def _extremum(pick: Callable[..., Any], sign: int, x: Any, axes: Any, **_: Any) -> Any:
    """XLA's own loses NaNs in large arrays, in some versions."""
    start = dtypes.lowest(x.dtype) if sign > 0 else dtypes.highest(x.dtype)
    best = pick(x, axes, initial=x.dtype.type(start))
    if x.dtype not in FLOATS:
        return best
    has_best_zero = np.any((x == 0) & (np.signbit(x) == (sign < 0)), axes)
    return np.where(best == 0, np.where(has_best_zero, sign, -sign) * 0.0, best).astype(x.dtype)


# Nothing about these is particular to JAX, and NumPy has nothing to compile.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "pad": _pad,
    "reduce_max": partial(_extremum, np.max, 1),
    "reduce_min": partial(_extremum, np.min, -1),
    "reduce_and": lambda x, axes, **_: np.bitwise_and.reduce(x, axes, x.dtype),
    "reduce_or": lambda x, axes, **_: np.bitwise_or.reduce(x, axes, x.dtype),
    "reshape": _reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "squeeze": lambda x, dimensions: np.squeeze(x, dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}
_BEST = dict.fromkeys(("by max", "cummax", "reduce_window_max"), np.inf)
_BEST |= dict.fromkeys(("by min", "cummin", "reduce_window_min"), -np.inf)


@dataclass(frozen=True)
class Step:
    eqn: JaxprEqn
    is_xlas: bool = False  # then it may merge with its neighbours, and skip a rounding
    rounds_factors: bool = False  # of a float32 product, as a GPU may

    @property
    def name(self) -> str:
        return builtin_name(self.eqn)

    @property
    def combiner(self) -> str | None:
        """The one operation that a general reduction applies."""
        is_general = self.name in ("reduce", "reduce_window")
        eqn = combiner_of(self.eqn.params["jaxpr"]) if is_general else None
        return f"by {eqn.primitive.name}" if eqn else None

    @property
    def result(self) -> Any:
        return self.eqn.outvars[0].aval

    def all_results(self, *operands: Any) -> list[Any]:
        if self.name in _IN_NUMPY and all(x.dtype in ALL for x in operands):
            results = _IN_NUMPY[self.name](*operands, **self.eqn.params)
            return list(map(np.asarray, results if isinstance(results, list) else [results]))
        results = self._bind(operands, self.eqn.params)
        if (best := _BEST.get(self.combiner or self.name)) and self.result.dtype in FLOATS:
            return [self._with_nans_and_signs(results[0], operands, best)]
        return results

    def _with_nans_and_signs(self, result: Any, operands: Sequence[Any], best: float) -> Any:
        """Restores the NaNs and the zeros' signs that XLA loses in large arrays' extrema."""

        def meets(is_sought: Callable[[Any], Any]) -> Any:
            marks = [np.where(is_sought(x), best, -best).astype(x.dtype) for x in operands]
            return self._bind(marks, self.eqn.params)[0] == best

        zero = math.copysign(0, best)
        has_best_zero = meets(lambda x: same_bits(x, np.asarray(zero)))
        result = np.where(result == 0, np.where(has_best_zero, zero, -zero), result)
        return np.where(meets(np.isnan), np.nan, result).astype(self.result.dtype)

    def __call__(self, *operands: Any) -> np.ndarray:
        return self.all_results(*operands)[0]

    def in_float64(self, *operands: Any) -> np.ndarray:
        params = {name: _widened(value) for name, value in self.eqn.params.items()}
        if "precision" in params:  # it may name an algorithm for narrower types
            params["precision"] = None
        with jax.enable_x64():
            return self._bind([wide(x) if x.dtype in FLOATS else x for x in operands], params)[0]

    def _bind(self, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        if self.name in PLACEMENTS:
            return list(operands)
        primitive = self.eqn.primitive
        params = {name: None if name in _ON_MESH else value for name, value in params.items()}
        with self.eqn.ctx.manager, without_mesh():
            results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return list(map(on_host, results if primitive.multiple_results else [results]))


def on_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value.dtype, DType) else value


def in_chunks(function: Callable[..., Any], operands: Sequence[np.ndarray]) -> np.ndarray:
    """`function` is elementwise."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    size = math.prod(shape)
    count = max(1, -(-size // CHUNK))
    padded = [np.ones((count, CHUNK), x.dtype) for x in operands]
    for whole, operand in zip(padded, operands, strict=True):
        whole.reshape(-1)[:size].reshape(shape)[...] = operand
    chunks = [function(*parts) for parts in zip(*padded, strict=True)]
    return np.concatenate(chunks)[:size].reshape(shape)


def combiner_of(value: Any) -> JaxprEqn | None:
    """If a parameter is a function that applies one operation to its two arguments."""
    jaxpr = open_jaxpr(value)[0]
    match getattr(jaxpr, "eqns", ()):
        case [eqn] if len(jaxpr.invars) == 2 and set(map(id, eqn.invars)) == set(
            map(id, jaxpr.invars)
        ):
            return eqn if eqn.outvars[0].aval.dtype in ALL else None
    return None


def _widened(parameter: Any) -> Any:
    if isinstance(parameter, DType):
        return F64 if parameter in FLOATS else parameter
    if (eqn := combiner_of(parameter)) is None:
        return parameter
    with jax.enable_x64():
        traced = jax.make_jaxpr(partial(bind, eqn))(np.float64(0), np.float64(0))
    return traced if hasattr(parameter, "consts") else open_jaxpr(traced)[0]
