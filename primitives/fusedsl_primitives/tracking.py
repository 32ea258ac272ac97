"""The fused calls of a traced function, and which of them read the results of which."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax._src.interpreters import partial_eval as pe
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from fusedsl_primitives.control_flow import offloads_its_body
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


def fused_calls(jaxpr: Any) -> list[FusedCall]:
    """Those that `jax.jit` would lower, at any depth, without their dead outputs."""
    live, _ = pe.dce_jaxpr(open_jaxpr(jaxpr)[0], True, instantiate=True)
    calls: list[FusedCall] = []
    _walk(live, [], calls)
    return calls


def _walk(jaxpr: Jaxpr, given: Sequence[Origin | None], calls: list[FusedCall]) -> list[Any]:
    """The origins of its results. A call, a loop or a branch passes its last operands in."""
    known = dict(zip(reversed(jaxpr.invars), reversed(given), strict=False))

    def origins(atoms: Sequence[Any]) -> list[Origin | None]:
        return [known.get(atom) if isinstance(atom, Var) else None for atom in atoms]

    for eqn in jaxpr.eqns:
        operands = origins(eqn.invars)
        if eqn.primitive is fusion_p:
            calls.append(call := FusedCall(eqn, operands))
            flat = jaxpr_to_compile(eqn.params["jaxpr"], eqn.params["compiler"])[0]
            inner = _walk(flat, [x if x and x.is_direct else None for x in operands], calls)
            results = [x if x and x.is_direct else Origin(call, n) for n, x in enumerate(inner)]
            known.update(zip(eqn.outvars, results, strict=True))
            continue
        if source := next(filter(None, operands), None):
            known.update(dict.fromkeys(eqn.outvars, source._replace(is_direct=False)))
        for body in () if offloads_its_body(eqn) else jaxprs_in_params(eqn.params):
            if len(results := _walk(body, operands, calls)) == len(eqn.outvars):
                known.update(zip(eqn.outvars, results, strict=True))
    return origins(jaxpr.outvars)
