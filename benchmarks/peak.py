"""The floor of a row that arithmetic limits: as many multiply-adds, and nothing else."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from fusedsl.backends.cpu.host import host
from fusedsl.backends.cpu.runtime.calls import NativeKernel, launch

CHAINS = 12  # that do not wait for each other: more than two units with five stages each can hold
PROGRAMS_PER_CORE = 8


def multiply_adds(function: Callable, args: Sequence[Any]) -> int:
    """In its matrix products as they are written, masked parts included."""
    return _in_products(jax.make_jaxpr(function)(*args).jaxpr)


def _in_products(jaxpr: Jaxpr) -> int:
    count = 0
    for eqn in jaxpr.eqns:
        count += sum(map(_in_products, jaxprs_in_params(eqn.params)))
        if eqn.primitive.name == "dot_general":
            left, result = (atom.aval.shape for atom in (eqn.invars[0], eqn.outvars[0]))  # type: ignore[attr-defined]
            summed = eqn.params["dimension_numbers"][0][0]
            count += math.prod(result) * math.prod(left[axis] for axis in summed)
    return count


def at_peak(count: int, dtype: str) -> Callable[[], Any]:
    """Halves are multiplied in float32. The result counts the multiply-adds of each program."""
    scalar, wide = ("double", np.float64) if dtype == "float64" else ("float", np.float32)
    lanes, programs = host().vector_bytes // wide().itemsize, PROGRAMS_PER_CORE * host().cores
    steps, vector = max(1, count // (programs * CHAINS * lanes)), f"<{lanes} x {scalar}>"

    def each(line: str) -> str:
        return "\n".join(line.replace("#", str(chain)) for chain in range(CHAINS))

    ir = f"""
define internal void @program(ptr %buffers, ptr %scratch, i64 %id) {{
entry:
  %ones.at = load ptr, ptr %buffers
  %totals.at = getelementptr ptr, ptr %buffers, i64 1
  %totals = load ptr, ptr %totals.at
  %ones = load {vector}, ptr %ones.at, align 1
  {each(f"%first# = load volatile {vector}, ptr %ones.at, align 1")}
  br label %loop
loop:
  %step = phi i64 [0, %entry], [%next, %loop]
  {each(f"%old# = phi {vector} [%first#, %entry], [%new#, %loop]")}
  {each(f"%new# = call {vector} @llvm.fma({vector} %ones, {vector} %ones, {vector} %old#)")}
  %next = add i64 %step, 1
  %more = icmp ult i64 %next, {steps}
  br i1 %more, label %loop, label %done
done:
  {each(f"%at# = getelementptr [{CHAINS} x {vector}], ptr %totals, i64 %id, i64 #")}
  {each(f"store {vector} %new#, ptr %at#, align 1")}
  ret void
}}"""
    kernel = NativeKernel("fusedsl_peak", ir, programs, scratch_bytes=0, streamed=())
    totals = jax.ShapeDtypeStruct((programs, CHAINS, lanes), wide)
    run, ones = jax.jit(lambda x: launch(kernel, [x], [totals])), jax.numpy.ones(lanes, wide)
    return lambda: run(ones)
