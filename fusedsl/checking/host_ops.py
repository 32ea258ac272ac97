"""Running one equation in JAX, on NumPy arrays, in its own types or in float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fusedsl.checking import numpy_arithmetic, numpy_indexing
from fusedsl.checking.estimates import as_f64, same_bits
from fusedsl.frontend.scatters import keeps_the_update
from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import ALL, BOOL, F64, FLOATS, I32, I64, U64, DType
from fusedsl_primitives import bind, is_elementwise, open_jaxpr, variables
from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.sites import without_mesh

# JAX compiles an operation for each shape, so elementwise ones get only these two.
SHORT_CHUNK, LONG_CHUNK = 1 << 13, 1 << 18

# The host has whole arrays, so these operations change nothing and these parameters do not apply.
PLACEMENTS = ("pvary", "reshard", "sharding_constraint")
_ON_MESH = ("out_sharding", "sharding")


def _broadcast(x: Any, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Any:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _iota(dtype: DType, shape: Sequence[int], dimension: int, **_: Any) -> Any:
    return _broadcast(np.arange(shape[dimension]).astype(dtype), shape, [dimension])


def _slice(x: Any, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[(*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)]


def _reshape(x: Any, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _pad(x: Any, filler: Any, padding_config: Any) -> Any:
    """Pad in NumPy, since XLA's pad aborts the process on some arrays of bfloat16."""
    for axis, (low, high, interior) in enumerate(padding_config):
        places = low + np.arange(x.shape[axis]) * (interior + 1)
        extent = low + high + max(x.shape[axis] * (interior + 1) - interior, 0)
        is_inside, rows = (places >= 0) & (places < extent), np.moveaxis(x, axis, 0)
        padded = np.full((extent, *rows.shape[1:]), filler, x.dtype)
        padded[places[is_inside]] = rows[is_inside]
        x = np.moveaxis(padded, 0, axis)
    return x


def _extremum(pick: Callable[..., Any], sign: int, x: Any, axes: Any, **_: Any) -> Any:
    """Reduce in NumPy, since some versions of XLA lose NaNs in large arrays."""
    start = dtypes.lowest(x.dtype) if sign > 0 else dtypes.highest(x.dtype)
    best = pick(x, axes, initial=x.dtype.type(start))
    if x.dtype not in FLOATS:
        return best
    has_best_zero = np.any((x == 0) & (np.signbit(x) == (sign < 0)), axes)
    return np.where(best == 0, np.where(has_best_zero, sign, -sign) * 0.0, best).astype(x.dtype)


def _dot_general(x: Any, y: Any, dimension_numbers: Any, **_: Any) -> Any:
    summed, batch = dimension_numbers
    left, right = list(range(x.ndim)), list(range(x.ndim, x.ndim + y.ndim))
    for a, b in zip((*summed[0], *batch[0]), (*summed[1], *batch[1]), strict=True):
        right[b] = a
    free = [a for a in (*left, *right) if (a in left) != (a in right)]
    return np.einsum(x, left, y, right, [*batch[0], *free], optimize=x.size + y.size > SHORT_CHUNK)


def _arg_extremum(pick: Callable[..., Any], x: Any, axes: Any, index_dtype: DType) -> Any:
    return np.asarray(pick(as_f64(x) if x.dtype in FLOATS else x, *axes), index_dtype)


# Nothing about these is particular to JAX, and NumPy has nothing to compile.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "iota": _iota,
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
# These have JAX's bits where no number is subnormal, which XLA takes for zero.
_UNLESS_SUBNORMAL: dict[str, Callable[..., Any]] = {
    "argmax": partial(_arg_extremum, np.argmax),
    "argmin": partial(_arg_extremum, np.argmin),
}
# These have them where the order of a sum is of no account: in integers, or as a bound in float64.
_IN_ANY_ORDER: dict[str, Callable[..., Any]] = {
    "dot_general": _dot_general,
    "reduce_sum": lambda x, axes, **_: x.sum(axes, x.dtype, initial=0),
}
# These have them for indices of int32. Some versions of JAX wrap those of other types around.
_AT_INDICES: dict[str, tuple[Callable[..., Any], slice]] = {
    "dynamic_slice": (numpy_indexing.dynamic_slice, slice(1, None)),
    "dynamic_update_slice": (numpy_indexing.dynamic_update_slice, slice(2, None)),
    "gather": (numpy_indexing.gather, slice(1, 2)),
}
_SCATTERS: dict[str, Callable[..., Any] | None] = {
    "scatter": None,
    **{f"scatter-{name}": getattr(lax, name) for name in ("add", "sub", "mul", "min", "max")},
}
# For each extremum that XLA computes, the value that beats all others.
_WINNERS = dict.fromkeys(("by max", "cummax", "reduce_window_max"), np.inf)
_WINNERS |= dict.fromkeys(("by min", "cummin", "reduce_window_min"), -np.inf)


@dataclass(frozen=True)
class HostOp:
    eqn: JaxprEqn
    in_xla: bool = False  # which may fuse it with its neighbours, and skip a rounding
    uses_tf32: bool = False  # a float32 matmul may round its operands, as on a GPU

    @property
    def name(self) -> str:
        return builtin_name(self.eqn)

    @property
    def combiner(self) -> str | None:
        """Name the one operation of a general reduction, as in "by add"."""
        is_general = self.name in ("reduce", "reduce_window")
        eqn = combiner_of(self.eqn.params["jaxpr"]) if is_general else None
        return f"by {eqn.primitive.name}" if eqn else None

    @property
    def result(self) -> Any:
        return self.eqn.outvars[0].aval

    def results(self, *operands: Any, in_float64: bool = False) -> list[Any]:
        """Run the equation, in NumPy or at a fixed shape where that gives the same bits."""
        params = self.eqn.params
        if in_float64:
            operands = tuple(as_f64(x) if _is_float(x.dtype) else x for x in operands)
            params = {name: _widen_parameter(value) for name, value in params.items()}
            if "precision" in params:  # it may name an algorithm for narrower types
                params["precision"] = None
        avals: list[Any] = [var.aval for var in self.eqn.outvars]
        types = [x.dtype for x in (*operands, *avals)]
        has_our_types = all(dtype in ALL for dtype in types)
        if has_our_types and (function := self._in_numpy(operands, in_float64)):
            with np.errstate(all="ignore"):
                results = function(*operands, **params)
            return list(map(np.asarray, results if isinstance(results, list) else [results]))
        if has_our_types and avals and not in_float64:
            result = numpy_arithmetic.compute(self.name, operands, avals[0].dtype)
            if result is not None:
                return [result]
        needs_x64 = in_float64 or any(dtype in (F64, I64, U64, np.complex128) for dtype in types)
        with jax.enable_x64(needs_x64 or jax.enable_x64.value):
            if has_our_types and (written := self.distinct_updates(*operands)):
                return [self._scatter(operands[0], *written)]
            if has_our_types and self._is_chunkable(operands, in_float64):
                return [map_in_chunks(lambda *chunks: self._bind(chunks, params)[0], operands)]
            results = self._bind(operands, params)
            if (best := _WINNERS.get(self.combiner or self.name)) and self.result.dtype in FLOATS:
                return [self._restore_nans_and_signs(results[0], operands, params, best)]
        return results

    def _in_numpy(self, operands: Sequence[Any], in_float64: bool) -> Callable[..., Any] | None:
        """Return a function of NumPy's that gives JAX's result for these operands."""
        name = self.name
        if name in _AT_INDICES:
            function, indices = _AT_INDICES[name]
            return function if _is_plain_access(operands[0], operands[indices]) else None
        if name in _UNLESS_SUBNORMAL:
            return None if numpy_arithmetic.may_be_flushed(operands[0]) else _UNLESS_SUBNORMAL[name]
        if name in _IN_ANY_ORDER:
            return _IN_ANY_ORDER[name] if self._has_any_order(operands, in_float64) else None
        return _IN_NUMPY.get(name)

    def _has_any_order(self, operands: Sequence[Any], in_float64: bool) -> bool:
        """Tell whether NumPy may take a sum. XLA adds no 0.0 to a lone term, and so keeps -0.0."""
        params, dtype = self.eqn.params, self.result.dtype
        axes = params["axes"] if "axes" in params else params["dimension_numbers"][0][0]
        wanted = F64 if in_float64 and dtype in FLOATS else dtype
        is_alike = all(x.dtype == wanted and x.ndim < 16 for x in operands)  # for einsum's letters
        has_terms = math.prod(operands[0].shape[axis] for axis in axes) > 1
        return is_alike and has_terms and (in_float64 if dtype in FLOATS else dtype != BOOL)

    def distinct_updates(self, *operands: Any) -> tuple[Any, Any] | None:
        """Return the flat places and the updates of a scatter, if it is known that none collide."""
        if self.name not in _SCATTERS or not _is_plain_access(operands[0], operands[1:2]):
            return None
        if self.name == "scatter" and not keeps_the_update(self.eqn.params["update_jaxpr"]):
            return None
        return numpy_indexing.scattered(*operands, **self.eqn.params)

    def _scatter(self, x: Any, places: Any, updates: Any) -> np.ndarray:
        result = np.array(x).reshape(-1)
        combine = _SCATTERS[self.name]
        result[places] = map_in_chunks(combine, [result[places], updates]) if combine else updates
        return result.reshape(x.shape)

    def _is_chunkable(self, operands: Sequence[Any], in_float64: bool) -> bool:
        """Tell whether the equation gives each element the same bits in an array of any shape."""
        if self.name == "div":  # XLA multiplies by the reciprocal of a divisor that it broadcasts
            return in_float64 or operands[0].shape == operands[1].shape
        if self.name == "bitcast_convert_type":
            return operands[0].shape == self.result.shape
        is_map = is_elementwise(self.eqn.primitive) and not self.eqn.primitive.multiple_results
        return is_map or self.name in ("clamp", "convert_element_type", "select_n")

    def _restore_nans_and_signs(self, result: Any, operands: Any, params: Any, best: float) -> Any:
        """Restore the NaNs and the zeros' signs that XLA loses in large arrays' extrema."""

        def meets(is_sought: Callable[[Any], Any]) -> Any:
            marks = [np.where(is_sought(x), best, -best).astype(x.dtype) for x in operands]
            return self._bind(marks, params)[0] == best

        zero = math.copysign(0, best)
        has_best_zero = meets(lambda x: same_bits(x, np.asarray(zero)))
        signed = np.where(result == 0, np.where(has_best_zero, zero, -zero), result)
        return np.where(meets(np.isnan), np.nan, signed).astype(result.dtype)

    def __call__(self, *operands: Any) -> np.ndarray:
        return self.results(*operands)[0]

    def in_float64(self, *operands: Any) -> np.ndarray:
        return self.results(*operands, in_float64=True)[0]

    def _bind(self, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        if self.name in PLACEMENTS:
            return list(operands)
        primitive = self.eqn.primitive
        params = {name: None if name in _ON_MESH else value for name, value in params.items()}
        with self.eqn.ctx.manager, without_mesh():
            results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return list(map(to_host, results if primitive.multiple_results else [results]))


def to_host(value: Any) -> Any:
    is_numeric = isinstance(getattr(value, "dtype", None), DType) and not isinstance(value, jax.Ref)
    return np.asarray(value) if is_numeric else value


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _is_plain_access(x: Any, indices: Sequence[Any]) -> bool:
    return bool(x.ndim and x.size) and x.dtype != BOOL and all(i.dtype == I32 for i in indices)


def map_in_chunks(function: Callable[..., Any], operands: Sequence[np.ndarray]) -> np.ndarray:
    """Apply an elementwise `function` to pieces of a fixed size, for which it compiles once."""
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))  # NumPy's stops at 32 axes
    size = math.prod(shape)
    chunk = SHORT_CHUNK if size < LONG_CHUNK else LONG_CHUNK
    count = max(1, math.ceil(size / chunk))
    padded = [np.ones((count, chunk), x.dtype) for x in operands]
    for whole, operand in zip(padded, operands, strict=True):
        whole.reshape(-1)[:size].reshape(shape)[...] = operand
    chunks = [function(*parts) for parts in zip(*padded, strict=True)]
    return np.concatenate(chunks)[:size].reshape(shape)


def combiner_of(value: Any) -> JaxprEqn | None:
    """Return the equation of a parameter that only applies one operation to two arguments."""
    jaxpr = open_jaxpr(value)[0]
    match getattr(jaxpr, "eqns", ()):
        case [eqn] if len(jaxpr.invars) == 2 and {*variables(eqn.invars)} == {*jaxpr.invars}:
            return eqn if eqn.outvars[0].aval.dtype in ALL else None
    return None


def _widen_parameter(parameter: Any) -> Any:
    if isinstance(parameter, DType):
        return F64 if _is_float(parameter) else parameter
    if (eqn := combiner_of(parameter)) is None:
        return parameter
    with jax.enable_x64():
        traced = jax.make_jaxpr(partial(bind, eqn))(np.float64(0), np.float64(0))
    return traced if hasattr(parameter, "consts") else open_jaxpr(traced)[0]
