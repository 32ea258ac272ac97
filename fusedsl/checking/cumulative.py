"""Error bounds for `cumlogsumexp`, and for the linear recurrences of derivatives."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from fusedsl.checking.estimates import Estimate, as_f64, within
from fusedsl.checking.host_ops import HostOp
from fusedsl.ir.dtypes import FLOATS, widened

_ROUNDINGS = 16  # as for any sum


def log_sum_exp(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate a `cumlogsumexp`, which moves by no more than any of its terms."""
    [x], axis, dtype = operands, op.eqn.params["axis"], op.result.dtype
    if dtype not in FLOATS:  # which JAX takes only if there are none
        return [x]

    def running(combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        turned = (axis,) if op.eqn.params["reverse"] else ()
        return np.flip(combine.accumulate(np.flip(values, turned), axis), turned)

    exact = running(np.logaddexp, as_f64(x.value))
    size, own = np.where(np.isfinite(exact), np.abs(exact), 0), float(jnp.finfo(dtype).eps)
    if op.in_xla:  # which may take one term after another, and round each total to their type
        rounding = (_ROUNDINGS + x.value.shape[axis]) * own * (running(np.maximum, size) + 1)
    else:
        rounding = _ROUNDINGS * float(jnp.finfo(widened(dtype)).eps) * (size + 1) + own * size
    error = running(np.maximum, x.error) + np.isfinite(exact) * rounding
    return [within(exact.astype(dtype), error)]


def linear_recurrence(op: HostOp, operands: Sequence[Estimate]) -> list[Estimate]:
    """Estimate a sum of long products, whose parts may overflow or vanish in some order."""
    (factors, terms), axis, limits = operands, op.eqn.params["axis"], jnp.finfo(op.result.dtype)
    is_log, steps = op.eqn.params["is_log"], _ROUNDINGS + terms.value.shape[axis]
    scales, sizes = as_f64(factors.value), np.abs(as_f64(terms.value))
    scales = scales if is_log else np.abs(scales)
    size = op.in_float64(scales, sizes)
    most = op.in_float64(scales := scales + factors.error, sizes + terms.error)
    growth = np.prod(np.maximum(np.exp(scales) if is_log else scales, 1), axis, keepdims=True)
    reach = growth * np.max(most, axis, keepdims=True, initial=1)
    error = most - size + steps * (float(limits.eps) * most + float(limits.tiny) * reach)
    exact = op.in_float64(factors.value, terms.value).astype(op.result.dtype)
    return [within(exact, np.where(reach < float(limits.max) / 2, error, np.inf))]
