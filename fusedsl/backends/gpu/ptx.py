"""A primitive that stands for one PTX instruction in an elementwise rule.

It has no lowering. Each GPU back end replaces it with its own form of inline assembly.
"""

import jax
from jax.extend.core import Primitive

from fusedsl.ir.dtypes import F32, F64

_REGISTERS = {F32: "f", F64: "d"}

ptx_p = Primitive("ptx")
ptx_p.def_abstract_eval(lambda first, *_, text, constraints: first)


def ptx(instruction: str, *operands: jax.Array) -> jax.Array:
    """Apply an instruction such as "div.rn" to floats of one shape and type."""
    dtype, count = operands[0].dtype, len(operands) + 1
    registers = ", ".join(f"${number}" for number in range(count))
    text = f"{instruction}.f{8 * dtype.itemsize} {registers};"
    return ptx_p.bind(*operands, text=text, constraints="=" + ",".join(_REGISTERS[dtype] * count))
