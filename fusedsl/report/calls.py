"""The fused calls of a traced function, each compiled as it would be to run."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

import fusedsl_primitives as primitives
from fusedsl.frontend.equations import SLICES
from fusedsl.program.program import Program
from fusedsl.report.kernels import Kernel, kernels_of
from fusedsl.support.options import Options
from fusedsl_primitives import FusedCall, Origin, bytes_of, is_structural, variables


@dataclass(frozen=True, eq=False)
class Call:
    traced: FusedCall
    jaxpr: Jaxpr  # flat
    program: Program
    kernels: list[Kernel]

    @property
    def name(self) -> str:
        return self.traced.name

    @property
    def linked_operands(self) -> dict[Origin, Any]:
        """Map the operands that come from other fused calls to their types."""
        pairs = zip(self.traced.origins, self.traced.eqn.invars, strict=True)
        return {origin: operand.aval for origin, operand in pairs if origin}

    @property
    def minimum_bytes(self) -> int:
        """Count the least traffic. What only passes through a loop counts in its body's fusion."""
        eqns = [eqn for eqn in self.jaxpr.eqns if not self._is_steered_by_xla(eqn)]
        looped = (x for eqn in self.jaxpr.eqns if self._is_steered_by_xla(eqn) for x in eqn.invars)
        made = {var for eqn in eqns for var in eqn.outvars}
        touched = Counter[Var]()
        for eqn in eqns:
            for var in set(variables(eqn.invars)) - made:
                is_sliced = eqn.primitive.name in SLICES and var is eqn.invars[0]
                touched[var] += bytes_of((eqn.outvars[0] if is_sliced else var).aval)
        read = sum(min(count, bytes_of(var.aval)) for var, count in touched.items())
        written = made & set(variables([*self.jaxpr.outvars, *looped]))
        # An update in place moves less than its array.
        return min(read + sum(bytes_of(var.aval) for var in written), self.program.bytes_moved)

    def _is_steered_by_xla(self, eqn: JaxprEqn) -> bool:
        bodies = jaxprs_in_params(eqn.params)
        return is_structural(eqn) and self.program.whole_bodies.isdisjoint(bodies)


def compile_calls(traced: Any, backend: str | None) -> list[Call]:
    """Compile each fused call, for `backend` if it is given. Equal calls share their kernels."""
    known: dict[Program, list[Kernel]] = {}
    calls, overwrites = [], primitives.expected_overwrites(traced)

    def compile_call(call: FusedCall) -> Set[Jaxpr]:
        body, compiler = call.eqn.params["jaxpr"], call.eqn.params["compiler"]
        jaxpr = primitives.jaxpr_to_compile(body, compiler)[0]
        options = _options_to_explain(compiler.options, backend)
        site = primitives.expected_site(jaxpr)._replace(overwrites=overwrites.get(body, ()))
        if options.backend not in (None, "xla") and not options.interpret:
            site = site._replace(platform="cpu" if options.backend == "cpu" else "cuda")
        program = replace(compiler, options=options).program_for(jaxpr, site)
        if program not in known:
            known[program] = kernels_of(program)
        calls.append(Call(call, jaxpr, program, known[program]))
        return program.whole_bodies

    primitives.fused_calls(traced, compile_call)
    return calls


def _options_to_explain(own: Options, backend: str | None) -> Options:
    """Return a call's options without tuning, which would run kernels, and with `backend`."""
    if backend is None:
        return replace(own, autotune=False)
    strict = own.strict and backend != "xla"
    return replace(own, autotune=False, backend=backend, interpret=False, strict=strict)
