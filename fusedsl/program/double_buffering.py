"""Double buffering, which spares a loop the copy of its carry.

XLA keeps a carry in one buffer. If a kernel reads the carry and may not write over it, as a stencil
may not, XLA would copy its result back after every step. With two steps to an iteration, the second
one writes back.
"""

from collections.abc import Container

from jax.extend.core import Jaxpr, JaxprEqn

import fusedsl_primitives as primitives
from fusedsl.errors import FusionError
from fusedsl.ir.tensor import stored_as
from fusedsl.machine.cost import LEAST_COPY
from fusedsl.program.program import KernelCall, Program
from fusedsl_primitives import Site


def double_buffer_loops(jaxpr: Jaxpr, site: Site, in_kernels: Container[int]) -> Jaxpr:
    """Unroll by two each loop of XLA's in which a kernel would make it copy the carry."""
    overwrites = primitives.overwrites_within(jaxpr, site.overwrites)

    def program_of(call: JaxprEqn) -> Program:
        body, compiler = call.params["jaxpr"], call.params["compiler"]
        flat, _ = primitives.jaxpr_to_compile(body, compiler)
        return compiler.program_for(flat, site._replace(overwrites=overwrites.get(body, ())))

    def unroll_if_needed(eqn: JaxprEqn) -> JaxprEqn:
        body = primitives.loop_body(eqn)
        calls = [e for e in body.eqns if e.primitive is primitives.fusion_p] if body else []
        try:
            would_copy = any(_rewrites_an_input(program_of(call)) for call in calls)
        except FusionError:  # the body raises it itself, unless `explain` gives it another back end
            return eqn
        return primitives.two_steps_at_a_time(eqn) if would_copy else eqn

    eqns = [x if n in in_kernels else unroll_if_needed(x) for n, x in enumerate(jaxpr.eqns)]
    return jaxpr.replace(eqns=eqns)


def _rewrites_an_input(program: Program) -> bool:
    """Tell whether a kernel reads a large input, and writes its replacement elsewhere."""
    for result in map(stored_as, program.fusion.outputs):
        if isinstance(call := result.definition, KernelCall) and result.size >= LEAST_COPY:
            in_place = dict(call.taken_over)
            kept = (x for n, x in enumerate(call.inputs) if n not in in_place.values())
            inputs = [x for x in map(stored_as, kept) if x.definition is None]
            is_apart = all(call.outputs[n] is not result for n in in_place)
            if is_apart and any((x.size, x.dtype) == (result.size, result.dtype) for x in inputs):
                return True
    return False
