"""The GPU's elementwise rules inside a Mosaic GPU kernel, replayed one primitive at a time.

So the two back ends compute the same bits, which matters when they share a program. Mosaic's own
arithmetic on floats would fuse products into sums, and it lacks most elementary functions.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from fusedsl.backends.gpu.elementwise import LIBDEVICE, RULES, ptx_p, trace_for_device
from fusedsl.ir.dtypes import F32, FLOATS, DType
from fusedsl.kernel.math.expansions import EXPANSIONS
from fusedsl_primitives import bind, flatten, mosaic, replay

# Primitives to which Mosaic gives JAX's meaning.
_ON_ANY = {"select_n", "bitcast_convert_type", "eq", "ne", "lt", "le", "gt", "ge", "max", "min"}
_ON_BITS = {"add", "sub", "mul", "neg", "and", "or", "xor", "not", "shift_left"}
_ON_BITS |= {"shift_right_logical", "shift_right_arithmetic"}

_ON_FLOAT32: dict[str, mosaic.Instruction] = {
    **{name: mosaic.library(name) for name in ("floor", "ceil", *LIBDEVICE)},
    **{
        name: mosaic.assembly(f"{name}.rn.f32 $0, $1, $2;", "=f,f,f")
        for name in ("add", "sub", "mul")
    },
    "abs": mosaic.library("absf"),
    "pow": mosaic.library("powf"),
}


def supports(operation: str, operands: tuple[DType, ...], result: DType) -> bool:
    """Tell whether the operation has a rule, all of whose primitives Mosaic GPU can run."""
    if operation not in RULES and operation not in EXPANSIONS:
        return False
    equations = _rule(operation, operands, result).eqns
    return all(_instruction(eqn) is not None or _is_native(eqn) for eqn in equations)


def apply(
    operation: str,
    operands: Sequence[jax.Array],
    dtype: DType,
    layout: Any,
    fill: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Trace `operation` on operands of one layout. `fill` makes a tile of a scalar."""
    rule = _rule(operation, tuple(x.dtype for x in operands), dtype)

    def on_tiles(eqn: JaxprEqn, *given: Any) -> list[jax.Array]:
        inputs = [
            fill(jnp.full((), x, _type_of(atom))) if isinstance(atom, Literal) else x
            for atom, x in zip(eqn.invars, given, strict=True)
        ]
        if instruction := _instruction(eqn):
            return [mosaic.elementwise(instruction, inputs, layout)]
        return inputs if eqn.primitive.name == "broadcast_in_dim" else bind(eqn, *inputs)

    return replay(rule, *operands, apply=on_tiles)[0]


@functools.cache
def _rule(operation: str, operands: tuple[DType, ...], result: DType) -> Jaxpr:
    return flatten(trace_for_device(operation, operands, result, shape=(2,)))[0]


def _instruction(eqn: JaxprEqn) -> mosaic.Instruction | None:
    if _type_of(eqn.invars[0]) != F32:
        return None
    if eqn.primitive is ptx_p:
        return mosaic.assembly(eqn.params["text"], eqn.params["constraints"])
    return _ON_FLOAT32.get(eqn.primitive.name)


def _is_native(eqn: JaxprEqn) -> bool:
    name, from_float = eqn.primitive.name, _type_of(eqn.invars[0]) in FLOATS
    if name == "convert_element_type":  # from a float to an integer, it would not saturate
        return not from_float or _type_of(eqn.outvars[0]) in FLOATS
    return name == "broadcast_in_dim" or name in _ON_ANY or (name in _ON_BITS and not from_float)


def _type_of(atom: Any) -> DType:
    return atom.aval.dtype
