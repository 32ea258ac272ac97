"""Seeing through primitives whose lowering is JAX code, as `mlir.lower_fun` makes it.

That is done after all transformations, so that such a primitive's own rules have been used.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax._src.interpreters import mlir
from jax.extend.core import JaxprEqn, Primitive

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.jaxprs import source_of
from fusedsl_primitives.sites import is_on_mesh

# JAX lowers more of its own primitives so, but they have kernels, or code that suits only XLA.
_JAXS_OWN = frozenset({"custom_linear_solve", "linear_call", "random_gamma", "remat_opt"})
_LOWER_FUN = inspect.unwrap(mlir.lower_fun(print)).__code__


def lowered_jaxpr(eqn: JaxprEqn) -> Any | None:
    """Return the JAX code that `eqn` is lowered as, or None if none can stand in for it."""
    name = builtin_name(eqn)
    function = _lowered_function(eqn.primitive) if not name or name in _JAXS_OWN else None
    if function is None and name == "random_gamma" and not is_on_mesh(eqn.outvars[0].aval):
        function = _draw_gamma
    if function is None:
        return None
    try:
        with source_of(eqn), eqn.ctx.manager:
            traced = jax.make_jaxpr(partial(function, **eqn.params))(*(x.aval for x in eqn.invars))
    except Exception:  # JAX's own lowering will report it, or has the context that we lack
        return None
    is_alike = list(map(_type, traced.out_avals)) == [_type(var.aval) for var in eqn.outvars]
    return traced if is_alike and set(traced.effects) <= set(eqn.effects) else None


def _lowered_function(primitive: Primitive) -> Callable[..., Any] | None:
    """Return the function behind `lower_fun`, unless this platform has a native lowering."""
    platform = jax.default_backend().replace("gpu", "cuda")
    general = mlir._lowerings.get(primitive)
    special = mlir._platform_specific_lowerings[platform].get(primitive, general)
    if any(
        not entry or getattr(entry.rule, "__code__", None) is not _LOWER_FUN
        for entry in (general, special)
    ):
        return None
    return inspect.getclosurevars(general.rule).nonlocals["fun"]  # type: ignore[no-any-return, union-attr]


def _draw_gamma(key: Any, shape: Any, *, log_space: bool, out_sharding: None) -> Any:
    """Do what the lowering of `random_gamma` does, which from JAX 0.12 on hides its function."""
    draw = inspect.unwrap(jax.random.gamma).__globals__["_gamma_impl_local"]
    return draw(key, shape, log_space=log_space, use_vmap=True)


def _type(aval: Any) -> tuple[Any, Any]:
    return getattr(aval, "shape", None), getattr(aval, "dtype", None)
