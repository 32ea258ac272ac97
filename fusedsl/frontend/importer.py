"""From a jaxpr to a Fusion, through the language's own operations."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from jax.dtypes import float0
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

import fusedsl_primitives as primitives
from fusedsl.errors import FusionError, Refusal
from fusedsl.frontend import (  # noqa: F401  (they fill the table)
    arithmetic,
    convolution,
    indexing,
    linalg,
    matmul,
    movement,
    random,
    scans,
    scatters,
    windows,
)
from fusedsl.frontend.control_flow import import_region
from fusedsl.frontend.rules import REGION_RULES, RULES, Imported, parameters_for
from fusedsl.frontend.stepwise import STEPWISE_RULES
from fusedsl.ir import dtypes
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard, Location, TensorType, located_at
from fusedsl.ir.monoids import BinaryReduction, Unrolled
from fusedsl.ir.nodes import ControlFlowOp, GlueOp, OpaqueOp, ReductionOp, XlaOp
from fusedsl.ir.tensor import TensorView, add_input, define
from fusedsl.ops.creation import constant
from fusedsl.ops.views import broadcast_to
from fusedsl.support import limits
from fusedsl_primitives.builtin import builtin_name

Tensors = Sequence[TensorView]
Types = Sequence[TensorType]
Run = Callable[..., list[Any]]
Rules = Mapping[str, Callable[..., Imported]]

NO_RULE = Refusal(
    "there is no kernel for this primitive",
    "write it in operations that have kernels (docs/operations.md)",
)
_SECOND_RUN = Refusal("it runs the loop again, only if that took a branch with a callback")


class ImportedJaxpr(NamedTuple):
    """A Fusion, and how it corresponds to the jaxpr that it was made from."""

    jaxpr: Jaxpr
    fusion: Fusion
    tensors: dict[Var, TensorView]
    exprs: list[list[Expr]]  # of each equation
    left: Mapping[int, Refusal]  # the equations that are XLA's by choice, by their positions
    opens_calls: bool
    cheap_loops: Collection[int] = ()  # that are quicker to repeat than their stacks are to save

    @property
    def all_exprs(self) -> list[Expr]:
        """List even those that no result needs, as a forward pass has for its backward pass."""
        return [expr for own in self.exprs for expr in own]

    def with_choices(
        self,
        left: Mapping[int, Refusal],
        unrolled: Collection[int] = (),
        regions: Collection[int] = (),
    ) -> "ImportedJaxpr":
        """Import the jaxpr again, with these choices, unless there are none."""
        if not (left or unrolled or regions):
            return self
        choices = left, unrolled, regions
        again = import_jaxpr(self.jaxpr, self.fusion.name, self.opens_calls, *choices)
        again.fusion.aliases = self.fusion.aliases
        return again


def import_jaxpr(
    jaxpr: Jaxpr,
    name: str,
    opens_calls: bool = False,
    left: Mapping[int, Refusal] = MappingProxyType({}),
    unrolled: Collection[int] = (),
    regions: Collection[int] = (),
    rules: Rules = RULES,
) -> ImportedJaxpr:
    """Import a jaxpr without constants. What the language cannot say is left to XLA.

    So are the equations at the positions in `left`. The reductions at those in `unrolled` are to be
    written out term by term. The loops and branches at those in `regions` are imported with their
    bodies, if kernels can run all of those. `opens_calls` is for a jaxpr that is only studied, and
    is not flat.
    """
    limits.check_limit(len(jaxpr.eqns), limits.FUSION_OPERATIONS, "operations in a fusion")
    if not has_known_shapes(jaxpr):
        raise FusionError(
            "kernels need known shapes, and one is symbolic: export it without strict"
        )
    fusion, bind, exprs = Fusion(name), primitives.binder_for(jaxpr), []
    tensors = {var: add_input(fusion, _type_of(var)) for var in jaxpr.invars}

    def visit(eqn: JaxprEqn, known: dict[Var, TensorView], refusal: Refusal | None) -> Tensors:
        operands = [_read(atom, known) for atom in eqn.invars]
        if not opens_calls or refusal is not None or (call := primitives.called_jaxpr(eqn)) is None:
            return _import_equation(eqn, operands, fusion, refusal, partial(bind, eqn), rules)
        body, _ = primitives.open_jaxpr(call)
        inner = {var: add_input(fusion, _type_of(var)) for var in body.constvars}
        inner.update(zip(body.invars, operands, strict=True))
        for each in body.eqns:
            inner.update(zip(each.outvars, visit(each, inner, None), strict=True))
        return [_read(atom, inner) for atom in body.outvars]

    with FusionGuard(fusion):
        for position, eqn in enumerate(jaxpr.eqns):
            start = fusion.container.end
            with located_at(primitives.user_location(eqn)):
                whole = _try_region(eqn, tensors) if position in regions else None
                results = visit(eqn, tensors, left.get(position)) if whole is None else whole
                results = list(map(_as_unrolled, results)) if position in unrolled else results
            tensors.update(zip(eqn.outvars, results, strict=True))
            exprs.append([x for x in fusion.container.since(start) if isinstance(x, Expr)])
        with located_at(None):
            fusion.outputs = [_read(atom, tensors) for atom in jaxpr.outvars]
    return ImportedJaxpr(jaxpr, fusion, tensors, exprs, left, opens_calls)


def import_alone(jaxpr: Jaxpr, position: int) -> Fusion | Refusal:
    """Return a Fusion of just one loop or branch, or why that cannot be a region.

    An operand that is filled with one number is a constant in it, since a plan may rely on that.
    """
    eqn, fusion = jaxpr.eqns[position], Fusion(jaxpr.eqns[position].primitive.name)
    fills = {x.outvars[0]: x.invars[0] for x in jaxpr.eqns[:position] if _is_fill(x)}
    with FusionGuard(fusion), located_at(primitives.user_location(eqn)):
        tensors = {
            var: broadcast_to(_read(fills[var], {}), _type_of(var).shape)
            if var in fills
            else add_input(fusion, _type_of(var))
            for var in dict.fromkeys(primitives.variables(eqn.invars))
        }
        if isinstance(results := _import_region(eqn, tensors), Refusal):
            return results
    fusion.outputs += results
    return fusion


def _is_fill(eqn: JaxprEqn) -> bool:
    if builtin_name(eqn) != "broadcast_in_dim" or not isinstance(eqn.invars[0], Literal):
        return False
    return _is_plain((type_ := _type_of(eqn.invars[0])).dtype) and not type_.shape


def regions_in(jaxpr: Jaxpr) -> list[int]:
    """List the positions of the loops and the branches."""
    return [n for n, eqn in enumerate(jaxpr.eqns) if builtin_name(eqn) in ("scan", "while", "cond")]


def cumulative_in(jaxpr: Jaxpr) -> list[int]:
    """List the positions of the cumulative operations that can be loops too."""
    return [n for n, eqn in enumerate(jaxpr.eqns) if builtin_name(eqn) in STEPWISE_RULES]


def _try_region(eqn: JaxprEqn, tensors: Mapping[Var, TensorView]) -> Tensors | None:
    return None if isinstance(results := _import_region(eqn, tensors), Refusal) else results


def _import_region(eqn: JaxprEqn, tensors: Mapping[Var, TensorView]) -> Tensors | Refusal:
    operands, types = [_read(x, tensors) for x in eqn.invars], list(map(_type_of, eqn.outvars))
    if builtin_name(eqn) in STEPWISE_RULES:
        result = _apply_rule(eqn, operands, types, None, STEPWISE_RULES)
        return [result] if isinstance(result, TensorView) else result
    return import_region(eqn, operands, types, _import_body)


@primitives.cached_by_jaxpr
def _import_body(jaxpr: Jaxpr) -> Fusion:
    return import_jaxpr(jaxpr, "body", regions=regions_in(jaxpr), rules=RULES | REGION_RULES).fusion


def _read(atom: Any, tensors: Mapping[Var, TensorView]) -> TensorView:
    return _import_literal(atom) if isinstance(atom, Literal) else tensors[atom]


def _as_unrolled(total: TensorView) -> TensorView:
    match total.definition:
        case ReductionOp(monoid=BinaryReduction(operation, dtype)) as expr:
            return define(ReductionOp(expr.inputs, Unrolled(operation, dtype), expr.axes))[0]
    return total


def import_whole(jaxpr: Jaxpr, name: str, refusal: Refusal) -> Fusion:
    """Return all of `jaxpr` as one operation that is left to XLA."""
    run = partial(primitives.replay, jaxpr, apply=primitives.binder_for(jaxpr))
    inputs, outputs = (list(map(_type_of, end)) for end in (jaxpr.invars, jaxpr.outvars))
    start = primitives.user_location(jaxpr.eqns[0]) if jaxpr.eqns else None
    return as_one_xla_call(name, run, inputs, outputs, refusal, start)


def as_one_xla_call(
    name: str, run: Run, inputs: Types, outputs: Types, refusal: Refusal, location: Location
) -> Fusion:
    """Return a Fusion that does nothing but let XLA call `run`."""
    fusion = Fusion(name)
    operands = tuple(add_input(fusion, type_) for type_ in inputs)
    fusion.effects.append(XlaOp(operands, name, run, tuple(outputs), refusal))
    with FusionGuard(fusion), located_at(location):
        fusion.outputs += define(fusion.effects[0])
    return fusion


def has_known_shapes(jaxpr: Jaxpr) -> bool:
    """Tell whether no extent is symbolic, as under `jax.export` some may be."""
    values = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    return all(isinstance(extent, int) for var in values for extent in _type_of(var).shape)


def _type_of(atom: Any) -> TensorType:
    """Return the type of a value. A token has neither shape nor dtype, and counts as empty."""
    shape = getattr(atom.aval, "shape", (0,))
    return TensorType(tuple(shape), getattr(atom.aval, "dtype", dtypes.DType(object)))


def _import_literal(atom: Literal) -> TensorView:
    type_ = _type_of(atom)
    if _is_plain(type_.dtype) and not type_.shape:
        return constant(atom.val, type_.dtype)
    # JAX can be set to keep whole arrays as literals. Like other constants, they are operands.
    call = (), "constant", lambda: [atom.val], (type_,)
    is_usable = _is_plain(type_.dtype) or type_.dtype == float0
    return define(GlueOp(*call) if is_usable else XlaOp(*call, _no_kernels(type_.dtype)))[0]


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, dtypes.DType) and dtype in dtypes.ALL


def _no_kernels(dtype: Any) -> Refusal:
    remedy = "compute in a real type of 16 bits or more, or with JAX's default keys"
    return Refusal(f"kernels do not compute with {dtype}", remedy)


def _import_equation(
    eqn: JaxprEqn,
    operands: Tensors,
    fusion: Fusion,
    left: Refusal | None,
    in_xla: Run,
    rules: Rules,
) -> Tensors:
    types = tuple(_type_of(var) for var in eqn.outvars)
    results = _apply_rule(eqn, operands, types, left, rules)
    if isinstance(results, TensorView):
        return [results]
    if not isinstance(results, Refusal):
        return results
    refusal = _why_bodies_are_unfused(eqn) if primitives.is_structural(eqn) else results
    call, pairs = (tuple(operands), eqn.primitive.name, in_xla, types), primitives.taken_over(eqn)
    if refusal is None:
        opaque: OpaqueOp = ControlFlowOp(*call) if primitives.has_bodies(eqn) else GlueOp(*call)
    else:
        opaque = XlaOp(*call, replace(refusal, is_forbidden=primitives.is_strict(eqn)))
    opaque.taken_over = tuple(pairs.items())
    if eqn.effects:
        fusion.effects.append(opaque)
    return define(opaque)


def _why_bodies_are_unfused(eqn: JaxprEqn) -> Refusal | None:
    """Return why a loop or branch is a fallback, or None if all its work is in fusions."""
    if primitives.is_second_run(eqn):
        return _SECOND_RUN
    if not (unfused := primitives.unfused_within(eqn)):
        return None
    names = ", ".join(dict.fromkeys(inner.primitive.name for inner in unfused))
    return Refusal(f"its body could not be made a fusion: {names}", "fuse the body on its own")


def _apply_rule(
    eqn: JaxprEqn, operands: Tensors, types: Types, left: Refusal | None, rules: Rules
) -> Imported:
    """Apply the equation's rule. What forbids a kernel is a better reason than a choice."""
    name = builtin_name(eqn)
    if (rule := rules.get(name) or random.KEY_RULES.get(name)) is None:
        return NO_RULE
    if isinstance(params := parameters_for(rule, eqn.params), Refusal):
        return params
    if primitives.is_offloaded(eqn):
        return Refusal("it is offloaded to the host", "keep it on the device")
    if any(primitives.is_partial_sum(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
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
        return rule(*operands, **params)
    except FusionError as error:  # JAX's primitive takes more than the language's operation does
        return Refusal(str(error), "use other types or shapes")
