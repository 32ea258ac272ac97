"""Sparing a loop the copy of its carry.

XLA keeps a carry in one buffer. A kernel that reads the carry cannot write there, so XLA would copy
its result back after every step. With two steps to an iteration, the second one writes back.
"""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from fusedsl.options import Options
from fusedsl.program import KernelCall, Program
from fusedsl.segment.placement import SMALL
from fusedsl.segment.roots import stored_as
from fusedsl_primitives import body_of_loop, fusion_p, jaxpr_to_compile, two_steps_at_a_time

Compile = Callable[[Jaxpr, str, Options], Program]


def alternate_buffers(jaxpr: Jaxpr, compile_: Compile) -> Jaxpr:
    def program_of(call: Any) -> Program:
        compiler = call["compiler"]
        return compile_(
            jaxpr_to_compile(call["jaxpr"], compiler)[0], compiler.name, compiler.options
        )

    def improved(eqn: JaxprEqn) -> JaxprEqn:
        calls = [e.params for e in body_of_loop(eqn) if e.primitive is fusion_p]
        would_copy = any(_rewrites_an_input(program_of(call)) for call in calls)
        return two_steps_at_a_time(eqn) if would_copy else eqn

    return jaxpr.replace(eqns=[improved(eqn) for eqn in jaxpr.eqns])


def _rewrites_an_input(program: Program) -> bool:
    """Whether one kernel reads a large input and writes a result that could take its place."""
    for result in map(stored_as, program.fusion.outputs):
        if isinstance(call := result.definition, KernelCall) and result.size >= SMALL:
            inputs = [x for x in map(stored_as, call.inputs) if x.definition is None]
            if any((x.size, x.dtype) == (result.size, result.dtype) for x in inputs):
                return True
    return False
