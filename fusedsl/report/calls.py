"""The fused calls of a traced function, each compiled as it would be to run."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Jaxpr, Var

from fusedsl.compiler import as_it_runs
from fusedsl.options import Options
from fusedsl.program import Fallback, Program
from fusedsl.report.kernels import Kernel, kernels_of
from fusedsl.segment.equations import SLICES, bytes_of
from fusedsl_primitives import (
    FusedCall,
    Origin,
    expected_overwrites,
    expected_site,
    fused_calls,
    is_structural,
    jaxpr_to_compile,
    left_beside_refs,
    open_jaxpr,
    variables,
)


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
        """The types of those that come from other fused calls."""
        pairs = zip(self.traced.origins, self.traced.eqn.invars, strict=True)
        return {origin: operand.aval for origin, operand in pairs if origin}

    @property
    def minimum_bytes(self) -> int:
        """What passes only through a loop is counted in the fusion of its body."""
        eqns = [eqn for eqn in self.jaxpr.eqns if not is_structural(eqn)]
        looped = (x for eqn in self.jaxpr.eqns if is_structural(eqn) for x in eqn.invars)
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


def compiled_calls(traced: Any, backend: str | None) -> list[Call]:
    """With `backend` in place of their own. Equal calls share their kernels."""
    known: dict[Program, list[Kernel]] = {}
    calls, overwrites = [], expected_overwrites(traced)
    for call in fused_calls(traced):
        compiler = call.eqn.params["compiler"]
        jaxpr = jaxpr_to_compile(call.eqn.params["jaxpr"], compiler)[0]
        options, site = _options(compiler.options, backend), expected_site(jaxpr)
        site = site._replace(overwrites=overwrites.get(call.eqn.params["jaxpr"], ()))
        if options.backend not in (None, "xla") and not options.interpret:
            site = site._replace(platform="cpu" if options.backend == "cpu" else "cuda")
        program = as_it_runs(jaxpr, compiler.name, options, site)
        if program not in known:
            known[program] = kernels_of(program)
        calls.append(Call(call, jaxpr, program, known[program]))
    return calls


def fallbacks_outside(traced: Any) -> list[Fallback]:
    """List the parts of fused functions that are in none of the fused calls."""
    return list(map(Fallback.beside_refs, left_beside_refs(open_jaxpr(traced)[0])))


def _options(own: Options, backend: str | None) -> Options:
    """Tuning would run kernels. It changes their schedules, and never what they compute."""
    if backend is None:
        return replace(own, autotune=False)
    strict = own.strict and backend != "xla"
    return replace(own, autotune=False, backend=backend, interpret=False, strict=strict)
