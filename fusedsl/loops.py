"""Sparing a scan the copy of its carry.

XLA keeps a carry in one buffer. A kernel that reads the carry cannot write there, so XLA would copy
its result back after every step. With two steps to an iteration, the second one writes back.
"""

from collections.abc import Callable

from jax.extend.core import Jaxpr, JaxprEqn

from fusedsl.options import Options
from fusedsl.program import KernelCall, Program
from fusedsl.segment.placement import SMALL
from fusedsl.segment.roots import stored_as
from fusedsl_primitives import fusion_p, jaxpr_to_compile, open_jaxpr

Compile = Callable[[Jaxpr, str, Options], Program]


def alternate_buffers(jaxpr: Jaxpr, compile_: Compile) -> Jaxpr:
    def unrolled(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name != "scan" or eqn.params["unroll"] != 1 or eqn.params["length"] < 2:
            return eqn
        if not any(map(_rewrites_an_input, _programs_in(eqn, compile_))):
            return eqn
        return eqn.replace(params={**eqn.params, "unroll": 2})

    return jaxpr.replace(eqns=[unrolled(eqn) for eqn in jaxpr.eqns])


def _programs_in(scan: JaxprEqn, compile_: Compile) -> list[Program]:
    body, _ = open_jaxpr(scan.params["jaxpr"])
    fusions = [
        (e.params["jaxpr"], e.params["compiler"]) for e in body.eqns if e.primitive is fusion_p
    ]
    return [
        compile_(jaxpr_to_compile(jaxpr, compiler)[0], compiler.name, compiler.options)
        for jaxpr, compiler in fusions
    ]


def _rewrites_an_input(program: Program) -> bool:
    """Whether one kernel reads a large input and writes a result that could take its place."""
    for result in map(stored_as, program.fusion.outputs):
        if isinstance(call := result.definition, KernelCall) and result.size >= SMALL:
            inputs = [x for x in map(stored_as, call.inputs) if x.definition is None]
            if any((x.size, x.dtype) == (result.size, result.dtype) for x in inputs):
                return True
    return False
