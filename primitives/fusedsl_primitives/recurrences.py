"""The derivatives of `cumprod` and `cumlogsumexp`, each as one linear recurrence.

JAX's own rules write out a tree with a level for each halving of the axis. That is hundreds of
strided operations, which take seconds to compile. A recurrence is one more cumulative operation:

    y = cumprod(x)      ->      dy[i] = x[i] * dy[i - 1] + y[i - 1] * dx[i]
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.jaxprs import bind, source_of
from fusedsl_primitives.sites import is_on_mesh

_SHORTEST = 8  # axis. Below it, JAX's tree is as small.

# y[i] = factors[i] * y[i - 1] + terms[i], and y[0] = terms[0]. With `is_log`, the first operand has
# the factors' logarithms, whose sums are accurate where long products of numbers near 1 are not.
linear_recurrence_p = Primitive("linear_recurrence")


def bind_to_differentiate(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """Apply an equation as `bind` does, but with our derivative if it has one here."""
    rule = _RULES.get(builtin_name(eqn))
    if rule is None or not _suits_a_recurrence(eqn):
        return bind(eqn, *operands)

    @jax.custom_jvp
    def cumulative(x: Any) -> Any:
        return bind(eqn, x)[0]

    @cumulative.defjvp
    def push(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        [y] = bind(eqn, *primals)
        with source_of(eqn), eqn.ctx.manager:
            return y, rule(*primals, y, *tangents, **eqn.params)

    return [cumulative(*operands)]


def _suits_a_recurrence(eqn: JaxprEqn) -> bool:
    aval: Any = eqn.outvars[0].aval
    if eqn.params.keys() != {"axis", "reverse"} or is_on_mesh(aval):
        return False
    is_known = all(isinstance(extent, int) for extent in aval.shape)
    is_long = is_known and aval.shape[eqn.params["axis"]] >= _SHORTEST
    return is_long and aval.dtype in (np.float32, np.float64)


def _product_tangent(x: Any, y: Any, dx: Any, **along: Any) -> Any:
    return linear_recurrence_p.bind(x, _previous(y, 1, **along) * dx, is_log=False, **along)


def _logsumexp_tangent(x: Any, y: Any, dx: Any, **along: Any) -> Any:
    """Weigh the two terms of each `logaddexp` as its own rule does, which takes inf for 0."""
    x, y = (jnp.where(value == np.inf, 0, value) for value in (x, y))
    is_later = _previous(jnp.ones(x.shape, bool), False, **along)
    shares = jnp.exp(jnp.where(is_later, x - y, 0))  # the first result is `x`, even if that is -inf
    logs = jnp.where(is_later, _previous(y, 0, **along) - y, 0)
    return linear_recurrence_p.bind(logs, shares * dx, is_log=True, **along)


def _previous(x: Any, first: Any, *, axis: int, reverse: bool) -> Any:
    """Move each element one step on, and begin with `first`."""
    step = (-1, 1, 0) if reverse else (1, -1, 0)
    widths = [step if own == axis else (0, 0, 0) for own in range(x.ndim)]
    return lax.pad(x, np.asarray(first, x.dtype), widths)


def _as_a_tree(factors: Any, terms: Any, *, axis: int, reverse: bool, is_log: bool) -> Any:
    """Compute a recurrence for XLA."""

    def combine(early: Sequence[Any], late: Sequence[Any]) -> tuple[Any, Any]:
        if is_log:
            return early[0] + late[0], early[1] * lax.exp(late[0]) + late[1]
        return early[0] * late[0], early[1] * late[0] + late[1]

    return lax.associative_scan(combine, (factors, terms), reverse, axis)[1]


def _factors_tangent(
    tangent: Any, y: Any, factors: Any, _: Any, *, is_log: bool, **along: Any
) -> Any:
    carried = _previous(y, 0, **along) * (lax.exp(factors) if is_log else 1)
    return linear_recurrence_p.bind(factors, carried * tangent, is_log=is_log, **along)


def _terms_tangent(tangent: Any, _: Any, factors: Any, __: Any, **params: Any) -> Any:
    return linear_recurrence_p.bind(factors, tangent, **params)


def _transpose(
    cotangent: Any, factors: Any, _: Any, *, axis: int, reverse: bool, is_log: bool
) -> Any:
    """Run the other way. Each factor then belongs to the step that it led from."""
    back: dict[str, Any] = {"axis": axis, "reverse": not reverse}
    moved, terms = _previous(factors, 0, **back), ad.instantiate_zeros(cotangent)
    return None, linear_recurrence_p.bind(moved, terms, is_log=is_log, **back)


def _batch(operands: Sequence[Any], mapped: Sequence[Any], *, axis: int, **params: Any) -> Any:
    pairs = list(zip(operands, mapped, strict=True))
    size = next(x.shape[at] for x, at in pairs if at is not None)
    leading = (batching.bdim_at_front(x, at, size) for x, at in pairs)
    return linear_recurrence_p.bind(*leading, axis=axis + 1, **params), 0


_RULES: dict[str, Callable[..., Any]] = {
    "cumprod": _product_tangent,
    "cumlogsumexp": _logsumexp_tangent,
}

linear_recurrence_p.def_abstract_eval(lambda factors, terms, **_: terms)
linear_recurrence_p.def_impl(jax.jit(_as_a_tree, static_argnames=("axis", "reverse", "is_log")))
ad.defjvp2(linear_recurrence_p, _factors_tangent, _terms_tangent)
ad.primitive_transposes[linear_recurrence_p] = _transpose
batching.primitive_batchers[linear_recurrence_p] = _batch
mlir.register_lowering(linear_recurrence_p, mlir.lower_fun(_as_a_tree, multiple_results=False))
