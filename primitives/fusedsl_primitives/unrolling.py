"""The parts of a loop, and loops that take two steps in each iteration."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxpr_as_fun

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.jaxprs import Atom, close, open_jaxpr
from fusedsl_primitives.settings import plain_settings
from fusedsl_primitives.sites import is_on_mesh, without_mesh

_BODY = {"scan": "jaxpr", "while": "body_jaxpr"}
_USUAL_TRIPS = 100  # a guess, for a loop whose length is not known


def loop_body(eqn: JaxprEqn) -> Jaxpr | None:
    """Return the body of a loop, and None for any other equation."""
    key = _BODY.get(builtin_name(eqn))
    return open_jaxpr(eqn.params[key])[0] if key else None


def carries_of(eqn: JaxprEqn) -> range:
    """Return the positions of the operands that a loop carries. They become its first results."""
    body = loop_body(eqn)
    if body is None:
        return range(0)
    # Versions of JAX count these differently. What a scan slices or stacks has one more axis.
    end = len(eqn.invars) - _count_stacked(eqn.invars, body.invars)
    return range(end - len(eqn.outvars) + _count_stacked(eqn.outvars, body.outvars), end)


class Loop(NamedTuple):
    """What the body of a loop should know of it, to choose between kernels and XLA."""

    trips: int = _USUAL_TRIPS  # of all the loops around it together
    sliced: tuple[Hashable, ...] = ()  # the `type_key` of each operand that a scan slices
    stacked: tuple[Hashable, ...] = ()  # the same for each result that it stacks


def loop_around_bodies(eqn: JaxprEqn, outer: Loop | None) -> Loop | None:
    """Describe the loops around the bodies of `eqn`, which itself runs inside `outer`."""
    outer_trips, name = outer.trips if outer else 1, builtin_name(eqn)
    if (body := loop_body(eqn)) is None:
        return outer and Loop(outer_trips)
    if name == "while" or not isinstance(eqn.params["length"], int):
        return Loop(outer_trips * _USUAL_TRIPS)
    carries = carries_of(eqn)
    sliced, stacked = body.invars[carries.stop :], body.outvars[len(carries) :]
    types = (tuple(type_key(x.aval) for x in atoms) for atoms in (sliced, stacked))
    return Loop(outer_trips * eqn.params["length"], *types)


def type_key(aval: Any) -> Hashable:
    """Return what two values have in common if they take equally long to copy."""
    return str(getattr(aval, "shape", None)), str(getattr(aval, "dtype", None))


def _count_stacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    pairs = zip(reversed(outside), reversed(inside), strict=False)
    return sum(getattr(x.aval, "ndim", 0) > getattr(y.aval, "ndim", 0) for x, y in pairs)


def scan_like(
    scan: JaxprEqn, body: Jaxpr, operands: Sequence[Atom], carries: range, results: Sequence[Var]
) -> JaxprEqn:
    """Return a scan with the steps of `scan`, which carries the `operands` at these positions."""
    sliced, stacked = len(operands) - carries.stop, len(results) - len(carries)
    params = {
        **_scan_parameters(carries.start, len(carries), sliced, stacked),
        "jaxpr": close(body),
    }
    params |= {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    return scan.replace(invars=list(operands), outvars=list(results), params=params)


@functools.cache
def _scan_parameters(fixed: int, carried: int, sliced: int, stacked: int) -> dict[str, Any]:
    """Trace a scan of scalars, for the way in which this JAX records how many of each it has."""

    def loop(constants: list[Any], carries: list[Any], rows: list[Any]) -> Any:
        def step(carries: list[Any], elements: list[Any]) -> Any:
            total = sum([*constants, *carries, *elements], np.float32(0))
            return [lax.neg(total) for _ in carries], [lax.neg(total) for _ in range(stacked)]

        return lax.scan(step, carries, rows, length=2)

    scalar, row = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((), (2,)))
    with jax.disable_jit(False), without_mesh(), plain_settings(x64=False):
        traced = jax.make_jaxpr(loop)([scalar] * fixed, [scalar] * carried, [row] * sliced)
    [eqn] = traced.eqns
    assert (len(eqn.invars), len(eqn.outvars)) == (fixed + carried + sliced, carried + stacked)
    return eqn.params


def two_steps_at_a_time(loop: JaxprEqn) -> JaxprEqn:
    """Return `loop` unrolled by two, or `loop` itself where that is not possible."""
    if loop.primitive.name == "while":
        return _unroll_while(loop)
    is_rolled = loop.params["unroll"] == 1 and loop.params["length"] > 1
    return loop.replace(params={**loop.params, "unroll": 2}) if is_rolled else loop


def _unroll_while(loop: JaxprEqn) -> JaxprEqn:
    """Unroll a while loop by two. The second step runs only if the condition still holds."""
    condition, body = loop.params["cond_jaxpr"], loop.params["body_jaxpr"]
    tested, fixed = loop.params["cond_nconsts"], loop.params["body_nconsts"]
    avals = [*condition.in_avals[:tested], *body.in_avals]
    is_batched = condition.out_avals[0].shape != ()
    if is_batched or loop.effects or any(map(is_on_mesh, avals)):
        return loop

    def twice(*args: Any) -> list[Any]:
        def step(carry: list[Any]) -> list[Any]:
            return jaxpr_as_fun(body)(*args[tested : tested + fixed], *carry)

        carry = step(list(args[tested + fixed :]))
        (goes_on,) = jaxpr_as_fun(condition)(*args[:tested], *carry)
        return lax.cond(goes_on, step, lambda carry: carry, carry)

    with loop.ctx.manager:
        doubled = jax.make_jaxpr(twice)(*avals)
    return loop.replace(
        invars=[*loop.invars[:tested], *loop.invars],
        params={**loop.params, "body_jaxpr": doubled, "body_nconsts": tested + fixed},
    )
