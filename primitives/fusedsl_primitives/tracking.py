"""The fused calls of a traced function, and which of them read the results of which."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxpr_as_fun, jaxprs_in_params

from fusedsl_primitives.control_flow import keeps_kernels_out
from fusedsl_primitives.donation import Overwrites, overwrites_if_called
from fusedsl_primitives.jaxprs import open_jaxpr
from fusedsl_primitives.primitive import fusion_p, jaxpr_to_compile


class Origin(NamedTuple):
    call: FusedCall
    position: int  # among its results
    is_direct: bool = True  # or else operations outside any fusion lie between


@dataclass(frozen=True, eq=False)
class FusedCall:
    eqn: JaxprEqn
    origins: Sequence[Origin | None]  # of its operands

    @property
    def compiler(self) -> Any:
        return self.eqn.params["compiler"]

    @property
    def name(self) -> str:
        return self.compiler.name


# Takes each fusion, and returns the bodies in it that are never lowered as fusions of their own.
Visit = Callable[[FusedCall], Container[Jaxpr]]


def fused_calls(jaxpr: Any, visit: Visit = lambda call: ()) -> list[FusedCall]:
    """List the fusions that `jax.jit` would lower, at any depth, without their dead outputs."""
    calls: list[FusedCall] = []

    def record(call: FusedCall) -> Container[Jaxpr]:
        calls.append(call)
        return visit(call)

    _visit_calls(_without_dead_code(jaxpr), [], record, ())
    return calls


def expected_overwrites(jaxpr: Any) -> Mapping[Jaxpr, Overwrites]:
    """Predict what each of the `fused_calls` may overwrite, by its `jaxpr` parameter."""
    return overwrites_if_called(_without_dead_code(jaxpr))


def with_donation(traced: Any) -> Any:
    """Return the jaxpr of what `jax.jit(...).trace` gave, as one call if that donates arguments."""
    if not traced.donate_argnums:
        return traced.jaxpr
    call = jax.jit(jaxpr_as_fun(traced.jaxpr), donate_argnums=traced.donate_argnums)
    return jax.make_jaxpr(call)(*traced.jaxpr.in_avals)


def _without_dead_code(jaxpr: Any) -> Jaxpr:
    """Drop dead code. JAX caches the result, so the fusions in it are the same ones each time."""
    return pe.dce_jaxpr(open_jaxpr(jaxpr)[0], True, instantiate=True)[0]


def _visit_calls(
    jaxpr: Jaxpr, given: Sequence[Origin | None], visit: Visit, skipped: Container[Jaxpr]
) -> list[Any]:
    """Visit the fusions in `jaxpr`, and return the origins of its results.

    `given` has the origins of its last inputs, which a call, a loop or a branch passes in.
    """
    known = dict(zip(reversed(jaxpr.invars), reversed(given), strict=False))

    def origins(atoms: Sequence[Any]) -> list[Origin | None]:
        return [known.get(atom) if isinstance(atom, Var) else None for atom in atoms]

    for eqn in jaxpr.eqns:
        operands = origins(eqn.invars)
        if eqn.primitive is fusion_p:
            whole = visit(call := FusedCall(eqn, operands))
            flat = jaxpr_to_compile(eqn.params["jaxpr"], eqn.params["compiler"])[0]
            direct = [x if x and x.is_direct else None for x in operands]
            inner = _visit_calls(flat, direct, visit, whole)
            results = [x if x and x.is_direct else Origin(call, n) for n, x in enumerate(inner)]
            known.update(zip(eqn.outvars, results, strict=True))
            continue
        if source := next(filter(None, operands), None):
            known.update(dict.fromkeys(eqn.outvars, source._replace(is_direct=False)))
        if keeps_kernels_out(eqn):
            continue
        for body in (x for x in jaxprs_in_params(eqn.params) if x not in skipped):
            if len(results := _visit_calls(body, operands, visit, ())) == len(eqn.outvars):
                known.update(zip(eqn.outvars, results, strict=True))
    return origins(jaxpr.outvars)
