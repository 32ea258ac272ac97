"""From a jaxpr to a Fusion, through the language's own operations."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jax.dtypes import float0
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from fusedsl.errors import FusionError, Refusal
from fusedsl.frontend import (  # noqa: F401  (they fill the table)
    arithmetic,
    convolution,
    indexing,
    movement,
    products,
    random,
    scans,
    scatters,
    windows,
)
from fusedsl.frontend.parameters import parameters_for
from fusedsl.frontend.rules import RULES, Imported
from fusedsl.ir import dtypes
from fusedsl.ir.base import TensorType
from fusedsl.ir.fusion import Fusion, FusionGuard, located_at
from fusedsl.ir.monoids import Plain, Unrolled
from fusedsl.ir.nodes import OpaqueOp, ReductionOp
from fusedsl.ir.tensor import TensorView, add_input, define
from fusedsl.ops.creation import constant
from fusedsl_primitives import (
    binder_for,
    is_offloaded,
    is_partial_sum,
    is_strict,
    is_structural,
    replay,
    taken_over,
    unfused_within,
    user_location,
)
from fusedsl_primitives.builtin import builtin_name


def import_jaxpr(
    jaxpr: Jaxpr, name: str, left: Mapping[int, Refusal], unrolled: Container[int] = ()
) -> Fusion:
    """`jaxpr` is flat and has no constants. What the language cannot say becomes an OpaqueOp.

    So do the equations at the positions in `left`, which gives the reason for each. The reductions
    at the positions in `unrolled` are to be written out term by term.
    """
    _check_shapes(jaxpr)
    fusion, bind = Fusion(name), binder_for(jaxpr)
    tensors = {var: add_input(fusion, _type_of(var)) for var in jaxpr.invars}

    def read(atom: Any) -> TensorView:
        return _literal(atom) if isinstance(atom, Literal) else tensors[atom]

    with FusionGuard(fusion):
        for place, eqn in enumerate(jaxpr.eqns):
            with located_at(user_location(eqn)):
                operands = [read(atom) for atom in eqn.invars]
                results = _import(eqn, operands, fusion, left.get(place), partial(bind, eqn))
                results = list(map(_as_unrolled, results)) if place in unrolled else results
            tensors.update(zip(eqn.outvars, results, strict=True))
        with located_at(None):
            fusion.outputs = [read(atom) for atom in jaxpr.outvars]
    return fusion


def _as_unrolled(total: TensorView) -> TensorView:
    match total.definition:
        case ReductionOp(monoid=Plain(operation, dtype)) as expr:
            return define(ReductionOp(expr.inputs, Unrolled(operation, dtype), expr.axes))[0]
    return total


def import_whole(jaxpr: Jaxpr, name: str, refusal: Refusal) -> Fusion:
    """All of `jaxpr` as one operation that is left to XLA."""
    fusion = Fusion(name)
    inputs = tuple(add_input(fusion, _type_of(var)) for var in jaxpr.invars)
    types = tuple(map(_type_of, jaxpr.outvars))
    run = partial(replay, jaxpr, apply=binder_for(jaxpr))
    fusion.effects.append(OpaqueOp(inputs, name, refusal, run, types))
    with FusionGuard(fusion), located_at(user_location(jaxpr.eqns[0]) if jaxpr.eqns else None):
        fusion.outputs += define(fusion.effects[0])
    return fusion


def has_rule(eqn: JaxprEqn) -> bool:
    return not isinstance(_parameters(eqn), Refusal)


def _parameters(eqn: JaxprEqn) -> dict[str, Any] | Refusal:
    """Those to call the equation's rule with, if there is one that knows them all."""
    name = builtin_name(eqn)
    if (rule := RULES.get(name) or random.KEY_RULES.get(name)) is None:
        return Refusal(
            "there is no kernel for this primitive",
            "write it in operations that have kernels (docs/operations.md)",
        )
    return parameters_for(rule, eqn.params)


def is_accepted(eqn: JaxprEqn) -> bool:
    """Whether the rule takes this very equation, found by trying it."""
    types = [_type_of(atom) for atom in eqn.invars]
    if not all(isinstance(extent, int) for type_ in types for extent in type_.shape):
        return False
    with FusionGuard(Fusion()) as fusion, located_at(None):
        operands = [add_input(fusion, type_) for type_ in types]
        return not isinstance(_by_rule(eqn, operands, list(map(_type_of, eqn.outvars))), Refusal)


def _check_shapes(jaxpr: Jaxpr) -> None:
    for var in [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]:
        if not all(isinstance(extent, int) for extent in _type_of(var).shape):
            raise FusionError(
                f"kernels need known shapes, and {var.aval} is symbolic: export it without strict"
            )


def _type_of(atom: Any) -> TensorType:
    """Tokens and the like have neither shape nor dtype, and count as empty."""
    shape = getattr(atom.aval, "shape", (0,))
    return TensorType(tuple(shape), getattr(atom.aval, "dtype", dtypes.DType(object)))


def _literal(atom: Literal) -> TensorView:
    type_ = _type_of(atom)
    if _is_plain(type_.dtype) and not type_.shape:
        return constant(atom.val, type_.dtype)
    # JAX can be set to keep whole arrays as literals. Like other constants, they are operands.
    refusal = None if _is_plain(type_.dtype) or type_.dtype == float0 else _no_kernels(type_.dtype)
    return define(OpaqueOp((), "constant", refusal, lambda: [atom.val], (type_,)))[0]


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, dtypes.DType) and dtype in dtypes.ALL


def _no_kernels(dtype: Any) -> Refusal:
    remedy = "compute in a real type of 16 bits or more, or with JAX's default keys"
    return Refusal(f"kernels do not compute with {dtype}", remedy)


def _import(
    eqn: JaxprEqn,
    operands: list[TensorView],
    fusion: Fusion,
    left: Refusal | None,
    in_xla: Callable[..., list[Any]],
) -> Sequence[TensorView]:
    types = tuple(_type_of(var) for var in eqn.outvars)
    results = _by_rule(eqn, operands, types, left)
    if isinstance(results, TensorView):
        return [results]
    if not isinstance(results, Refusal):
        return results
    refusal = _unless_bodies_are_fused(eqn) if is_structural(eqn) else results
    if refusal is not None and is_strict(eqn):
        refusal = replace(refusal, is_forbidden=True)
    name, pairs = eqn.primitive.name, tuple(taken_over(eqn).items())
    opaque = OpaqueOp(tuple(operands), name, refusal, in_xla, types, taken_over=pairs)
    if eqn.effects:
        fusion.effects.append(opaque)
    return define(opaque)


def _unless_bodies_are_fused(eqn: JaxprEqn) -> Refusal | None:
    """A loop or branch is no fallback only if all that it computes is in fusions."""
    if not (unfused := unfused_within(eqn)):
        return None
    names = ", ".join(dict.fromkeys(inner.primitive.name for inner in unfused))
    return Refusal(f"its body could not be made a fusion: {names}", "fuse the body on its own")


def _by_rule(
    eqn: JaxprEqn,
    operands: list[TensorView],
    types: Sequence[TensorType],
    left: Refusal | None = None,
) -> Imported:
    """What forbids a kernel is a better reason than that it is `left` to XLA by choice."""
    if isinstance(params := _parameters(eqn), Refusal):
        return params
    if is_offloaded(eqn):
        return Refusal("it is offloaded to the host", "keep it on the device")
    if any(is_partial_sum(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        return Refusal("each device holds only a term of its value", "sum over the devices first")
    unusual = [t.dtype for t in (*(x.type for x in operands), *types) if not _is_plain(t.dtype)]
    for dtype in unusual:
        if not random.is_default_key(dtype):
            return _no_kernels(dtype)
    if left is not None:
        return left
    try:
        if unusual:
            with eqn.ctx.manager:  # an equation keeps the way of drawing that it was traced with
                return random.import_with_keys(eqn.primitive.name, operands, params, types)
        return RULES[eqn.primitive.name](*operands, **params)
    except FusionError as error:  # JAX's primitive takes more than the language's operation does
        return Refusal(str(error), "use other types or shapes")
