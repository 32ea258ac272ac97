"""Running a jaxpr on the host, one equation at a time, with its calls, loops and branches."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from fusedsl.checking.host_ops import HostOp, to_host
from fusedsl_primitives import called_jaxpr, open_jaxpr, variables
from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.unrolling import carries_of


class Evaluator:
    """Gives the bits of `jax.disable_jit`, or the results with every float widened to float64.

    A subclass may compute with other values than arrays. None is a value that is not known.
    """

    def __init__(self, in_float64: bool = False) -> None:
        self.in_float64 = in_float64

    def wrap(self, array: Any) -> Any:
        """Return the value that stands for an argument or a constant."""
        return array

    def decide(self, predicate: Any) -> np.ndarray | None:
        """Return the array that chooses a branch or ends a loop, if it is known."""
        return predicate

    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
        """Return the results of an equation that is no call, loop or branch."""
        return HostOp(eqn).results(*operands, in_float64=self.in_float64)

    def run_body(self, eqn: JaxprEqn, body: Any, args: Sequence[Any]) -> list[Any]:
        """Run one of the bodies of a call, a loop or a branch."""
        return self.run(body, args)

    def run(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr, consts = open_jaxpr(closed)
        given = [*(self.wrap(to_host(x)) for x in consts), *args]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> Any:
            is_literal = isinstance(atom, Literal)
            return self.wrap(np.asarray(atom.val, atom.aval.dtype)) if is_literal else values[atom]

        last_reader: dict[Any, Any] = {var: e for e in jaxpr.eqns for var in variables(e.invars)}
        last_reader |= dict.fromkeys(variables(jaxpr.outvars))
        for eqn in jaxpr.eqns:
            results = self._run_equation(eqn, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results or [None] * len(eqn.outvars), strict=True))
            for var in variables(eqn.invars):
                if last_reader[var] is eqn:  # a long chain would not fit in memory
                    values.pop(var, None)
        return list(map(read, jaxpr.outvars))

    def _run_equation(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
        if _has_unknown(operands):
            return None
        if (body := called_jaxpr(eqn)) is not None:
            return self.run_body(eqn, body, operands)
        match builtin_name(eqn):
            case "cond":
                index, branches = self.decide(operands[0]), eqn.params["branches"]
                return None if index is None else self.run_body(eqn, branches[index], operands[1:])
            case "while":
                return self._run_while(eqn, operands)
            case "scan":
                return self._run_scan(eqn, operands)
        return self.apply(eqn, operands)

    def _run_while(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any] | None:
        split, start = eqn.params["cond_nconsts"], carries_of(eqn).start
        carries = operands[start:]
        while True:
            [test] = self.run_body(eqn, eqn.params["cond_jaxpr"], operands[:split] + carries)
            if test is None or (is_running := self.decide(test)) is None:
                return None
            if not is_running.any():
                return carries
            results = self.run_body(eqn, eqn.params["body_jaxpr"], operands[split:start] + carries)
            if _has_unknown(results):
                return None
            carries = jax.tree.map(partial(_update_where, is_running), results, carries)

    def _run_scan(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any] | None:
        at, steps = carries_of(eqn), range(eqn.params["length"])
        consts, xs = operands[: at.start], operands[at.stop :]
        carries = operands[at.start : at.stop]
        if not steps:
            types: list[Any] = [var.aval for var in eqn.outvars[len(at) :]]
            return carries + [self.wrap(to_host(jnp.zeros(y.shape, y.dtype))) for y in types]
        ys = {}
        for step in reversed(steps) if eqn.params["reverse"] else steps:
            slices = jax.tree.map(itemgetter((step, ...)), xs)
            results = self.run_body(eqn, eqn.params["jaxpr"], consts + carries + slices)
            if _has_unknown(results):
                return None
            carries, ys[step] = results[: len(at)], results[len(at) :]
        return carries + jax.tree.map(_stack, *(ys[step] for step in steps))


def _has_unknown(values: Sequence[Any]) -> bool:
    return any(value is None for value in values)


def _update_where(is_running: np.ndarray, new: Any, old: Any) -> Any:
    """Under `vmap`, the members of a batch leave a while loop at different times."""
    mask = np.expand_dims(is_running, tuple(range(is_running.ndim, new.ndim)))
    return (np if isinstance(new, np.ndarray) else jnp).where(mask, new, old)


def _stack(*slices: Any) -> Any:
    return (np if isinstance(slices[0], np.ndarray) else jnp).stack(slices)  # keys are JAX's
