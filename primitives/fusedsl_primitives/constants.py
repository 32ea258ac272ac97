"""Making Python numbers constants of a function that was traced without their values.

They have met JAX's arithmetic, as under `jax.jit`, and the compiler still sees what they are:

    lambda x, n: scan(lambda c, _: pow(c, n), x), n = 3  ->  scan(lambda c, _: integer_pow[3](c), x)
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.inlining import ALL_CALLS
from fusedsl_primitives.jaxprs import open_jaxpr, rewire, substitute, variables
from fusedsl_primitives.unrolling import carries_of

LARGEST_EXPONENT = 16  # each multiplication rounds, so higher powers stay a `pow`


def with_constants(jaxpr: Jaxpr, operands: Sequence[Any]) -> Jaxpr:
    """Return `jaxpr` with a literal for each operand that is a Python number. Its inputs stay."""
    pairs = zip(jaxpr.invars, operands, strict=True)
    numbers = ((var, x) for var, x in pairs if isinstance(x, bool | int | float | complex))
    return _with_literals(jaxpr, {var: _literal(x) for var, x in numbers})


def _literal(number: Any) -> Any:
    return open_jaxpr(jax.make_jaxpr(lambda: number)())[0].outvars[0]


def _with_literals(closed: Any, known: Mapping[Var, Any]) -> Any:
    if not known:
        return closed
    jaxpr, _ = open_jaxpr(closed)
    eqns = [_specialize(eqn, known) for eqn in jaxpr.eqns]
    changed = jaxpr.replace(eqns=eqns, outvars=substitute(jaxpr.outvars, known))
    return changed if jaxpr is closed else closed.replace(jaxpr=changed)


def _specialize(eqn: JaxprEqn, known: Mapping[Var, Any]) -> JaxprEqn:
    if known.keys().isdisjoint(variables(eqn.invars)):
        return eqn
    literals = [known.get(atom) if isinstance(atom, Var) else None for atom in eqn.invars]
    if builtin_name(eqn) == "pow" and _is_small_power(eqn, literals[1]):
        base, power = substitute(eqn.invars[:1], known), {"y": int(literals[1].val)}  # type: ignore[union-attr]
        return eqn.replace(primitive=lax.integer_pow_p, invars=base, params=power)

    def specialize_body(body: Any, fixed: Sequence[Any]) -> Any:
        if isinstance(body, tuple):
            return tuple(specialize_body(branch, fixed) for branch in body)
        pairs = zip(open_jaxpr(body)[0].invars, fixed, strict=False)
        return _with_literals(body, {var: x for var, x in pairs if x is not None})

    bodies = {
        key: specialize_body(eqn.params[key], literals[span])
        for key, span in _invariant_operands(eqn).items()
    }
    return rewire(eqn, known, params=eqn.params | bodies)


def _is_small_power(eqn: JaxprEqn, exponent: Literal | None) -> bool:
    if exponent is None or eqn.invars[0].aval != eqn.outvars[0].aval:
        return False
    return np.asarray(exponent.val).dtype.kind == "i" and abs(exponent.val) <= LARGEST_EXPONENT


def _invariant_operands(eqn: JaxprEqn) -> dict[str, slice]:
    """Map each parameter with a body to the operands that are always that body's first inputs."""
    name, params = builtin_name(eqn), eqn.params
    if name == "scan":
        return {"jaxpr": slice(carries_of(eqn).start)}
    if name == "while":
        tested, fixed = params["cond_nconsts"], params["body_nconsts"]
        return {"cond_jaxpr": slice(tested), "body_jaxpr": slice(tested, tested + fixed)}
    if name == "cond":
        return {"branches": slice(1, None)}
    keys = params.keys() & {"jaxpr", "call_jaxpr"} if name in ALL_CALLS else ()
    return dict.fromkeys(keys, slice(None))
