"""Sparing a loop the copy of its carry.

XLA keeps a carry in one buffer. If a kernel reads the carry and may not write over it, as a stencil
may not, XLA would copy its result back after every step. With two steps to an iteration, the second
one writes back.
"""

from collections.abc import Callable

from jax.extend.core import Jaxpr, JaxprEqn

from fusedsl.program import KernelCall, Program
from fusedsl.segment.placement import SMALL
from fusedsl.segment.roots import stored_as
from fusedsl_primitives import fusion_p, loop_body, two_steps_at_a_time


def alternate_buffers(jaxpr: Jaxpr, program_of: Callable[[JaxprEqn], Program]) -> Jaxpr:
    """`program_of` compiles a fusion in the body of a loop."""

    def improved(eqn: JaxprEqn) -> JaxprEqn:
        body = loop_body(eqn)
        calls = [e for e in body.eqns if e.primitive is fusion_p] if body else []
        would_copy = any(_rewrites_an_input(program_of(call)) for call in calls)
        return two_steps_at_a_time(eqn) if would_copy else eqn

    return jaxpr.replace(eqns=[improved(eqn) for eqn in jaxpr.eqns])


def _rewrites_an_input(program: Program) -> bool:
    """Whether one kernel reads a large input, and writes apart a result that could replace it."""
    for result in map(stored_as, program.fusion.outputs):
        if isinstance(call := result.definition, KernelCall) and result.size >= SMALL:
            in_place = dict(call.taken_over)
            kept = (x for n, x in enumerate(call.inputs) if n not in in_place.values())
            inputs = [x for x in map(stored_as, kept) if x.definition is None]
            is_apart = all(call.outputs[n] is not result for n in in_place)
            if is_apart and any((x.size, x.dtype) == (result.size, result.dtype) for x in inputs):
                return True
    return False
