"""From a jaxpr to a Fusion, through the language's own operations."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from fusedsl.errors import FusionError, Refusal
from fusedsl.frontend import arithmetic, indexing, movement  # noqa: F401  (they fill the table)
from fusedsl.frontend.rules import RULES, Imported
from fusedsl.ir import dtypes
from fusedsl.ir.base import TensorType
from fusedsl.ir.fusion import Fusion, FusionGuard, located_at
from fusedsl.ir.nodes import OpaqueOp
from fusedsl.ir.tensor import TensorView, add_input, define
from fusedsl.ops.creation import constant
from fusedsl_primitives import bind, replay, user_location
from fusedsl_primitives.builtin import is_builtin


def import_jaxpr(jaxpr: Jaxpr, name: str) -> Fusion:
    """`jaxpr` is flat and has no constants. What the language cannot say becomes an OpaqueOp."""
    fusion = Fusion(name)
    tensors = {var: add_input(fusion, _type_of(var)) for var in jaxpr.invars}

    def read(atom: Any) -> TensorView:
        return _literal(atom) if isinstance(atom, Literal) else tensors[atom]

    with FusionGuard(fusion):
        for eqn in jaxpr.eqns:
            with located_at(user_location(eqn)):
                results = _import(eqn, [read(atom) for atom in eqn.invars], fusion)
            tensors.update(zip(eqn.outvars, results, strict=True))
        with located_at(None):
            fusion.outputs = [read(atom) for atom in jaxpr.outvars]
    return fusion


def import_whole(jaxpr: Jaxpr, name: str, reason: str) -> Fusion:
    """All of `jaxpr` as one operation that is left to XLA."""
    fusion = Fusion(name)
    inputs = tuple(add_input(fusion, _type_of(var)) for var in jaxpr.invars)
    types = tuple(map(_type_of, jaxpr.outvars))
    fusion.effects.append(OpaqueOp(inputs, name, reason, partial(replay, jaxpr), types))
    with FusionGuard(fusion), located_at(user_location(jaxpr.eqns[0]) if jaxpr.eqns else None):
        fusion.outputs += define(fusion.effects[0])
    return fusion


def _type_of(atom: Any) -> TensorType:
    """Tokens and the like have neither shape nor dtype, and count as empty."""
    shape = getattr(atom.aval, "shape", (0,))
    if not all(isinstance(extent, int) for extent in shape):
        raise FusionError(f"kernels need known shapes, and {atom.aval} is symbolic")
    return TensorType(tuple(shape), getattr(atom.aval, "dtype", dtypes.DType(object)))


def _literal(atom: Literal) -> TensorView:
    type_ = _type_of(atom)
    if _is_plain(type_.dtype) and not type_.shape:
        return constant(atom.val, type_.dtype)
    return define(OpaqueOp((), "constant", _no_kernels(type_.dtype), lambda: [atom.val], (type_,)))[
        0
    ]


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, dtypes.DType) and dtype in dtypes.ALL


def _no_kernels(dtype: Any) -> str:
    return f"kernels do not compute with {dtype}"


def _import(eqn: JaxprEqn, operands: list[TensorView], fusion: Fusion) -> Sequence[TensorView]:
    types = tuple(_type_of(var) for var in eqn.outvars)
    results = _by_rule(eqn, operands, types)
    if isinstance(results, TensorView):
        return [results]
    if not isinstance(results, Refusal):
        return results
    opaque = OpaqueOp(
        tuple(operands), eqn.primitive.name, results.reason, partial(bind, eqn), types
    )
    if eqn.effects:
        fusion.effects.append(opaque)
    return define(opaque)


def _by_rule(eqn: JaxprEqn, operands: list[TensorView], types: Sequence[TensorType]) -> Imported:
    rule = RULES.get(eqn.primitive.name)
    # A user's own primitive may share its name with one of JAX's.
    if rule is None or not is_builtin(eqn.primitive):
        return Refusal("there is no kernel for this primitive")
    for type_ in [*(operand.type for operand in operands), *types]:
        if not _is_plain(type_.dtype):
            return Refusal(_no_kernels(type_.dtype))
    try:
        return rule(*operands, **eqn.params)
    except FusionError as error:  # JAX's primitive takes more than the language's operation does
        return Refusal(str(error))
