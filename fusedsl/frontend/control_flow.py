"""Imports `scan`, `while` and `cond` as regions, whose bodies are Fusions.

A region holds plain arrays only. So keys pass through it as their words, and the constants of its
bodies become its first operands.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

import fusedsl_primitives as primitives
from fusedsl.errors import Refusal
from fusedsl.frontend.random import key_data, wrap_key_data
from fusedsl.frontend.rules import REGION_RULES, Imported
from fusedsl.ir import dtypes
from fusedsl.ir.control_flow import RegionOp, ScanOp, Subgraph, SwitchOp, WhileOp
from fusedsl.ir.edit.cloner import Cloner
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard, TensorType
from fusedsl.ir.nodes import GlueOp, OpaqueOp
from fusedsl.ir.tensor import TensorView, add_input, define, redefine
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import convert

Tensors = Sequence[TensorView]
ImportBody = Callable[[Jaxpr], Fusion]

_PARAMETERS = {
    "scan": {"jaxpr", "length", "reverse", "unroll", "linear", "_split_transpose"}
    | {"num_consts", "num_carry", "ft_in", "ft_out"},
    "while": {"cond_jaxpr", "cond_nconsts", "body_jaxpr", "body_nconsts"},
    "cond": {"branches", "branches_platforms"},
}
_BY_PLATFORM = Refusal("it depends on the platform")


class _Body(NamedTuple):
    fusion: Fusion
    constants: Sequence[object]  # the values of its leading inputs


def import_region(
    eqn: JaxprEqn, operands: Tensors, types: Sequence[TensorType], import_body: ImportBody
) -> Tensors | Refusal:
    """Define a loop or a branch in the active Fusion, or say what in it has no kernel."""
    name = eqn.primitive.name
    if eqn.effects or not _PARAMETERS[name].issuperset(eqn.params):
        return Refusal("it has effects, or a parameter that kernels do not know")
    bodies = [_Body(import_body(jaxpr), values) for jaxpr, values in primitives.flat_bodies(eqn)]
    if not bodies:
        return _BY_PLATFORM
    given = list(map(key_data, operands))
    made = {"scan": _scan, "while": _while, "cond": _switch}[name](eqn, given, bodies)
    for tensor in (x for body in made.bodies for x in _tensors_in(body)):
        if isinstance(tensor.definition, OpaqueOp):
            return Refusal(f"its body has {tensor.definition.label}, which no kernel runs")
        if tensor.dtype not in dtypes.ALL:
            return Refusal(f"kernels do not compute with {tensor.dtype}")
    return list(map(wrap_key_data, define(made), types))


def _tensors_in(fusion: Fusion) -> list[TensorView]:
    return [*fusion.inputs, *(tensor for expr in fusion.exprs() for tensor in expr.outputs)]


def _scan(eqn: JaxprEqn, operands: Tensors, bodies: Sequence[_Body]) -> RegionOp:
    [body], carries = bodies, primitives.carries_of(eqn)
    region = _Region(operands[: carries.stop], [_row_of(x) for x in operands[carries.stop :]])
    [step] = region.finish([region.call(body, region.inputs)])
    inputs, fixed = (*region.constants, *operands), len(region.constants) + carries.start
    return ScanOp(inputs, (step,), fixed, len(carries), eqn.params["length"], eqn.params["reverse"])


def _row_of(stack: TensorView) -> TensorType:
    return TensorType(stack.shape[1:], stack.dtype)


def _while(eqn: JaxprEqn, operands: Tensors, bodies: Sequence[_Body]) -> RegionOp:
    (condition, body), carries = bodies, primitives.carries_of(eqn)
    region, tested = _Region(operands), eqn.params["cond_nconsts"]
    test = region.call(condition, [*region.inputs[:tested], *region.inputs[carries.start :]])
    [step] = region.finish([[*test, *region.call(body, region.inputs[tested:])]])
    fixed = len(region.constants) + carries.start
    return WhileOp((*region.constants, *operands), (step,), fixed, len(carries))


def _switch(eqn: JaxprEqn, operands: Tensors, bodies: Sequence[_Body]) -> RegionOp:
    region = _Region(operands[1:])
    branches = region.finish([region.call(body, region.inputs) for body in bodies])
    index = convert(operands[0], dtypes.I32) if len(bodies) > 1 else constant(0, dtypes.I32)
    return SwitchOp((index, *region.constants, *operands[1:]), tuple(branches))


class _Region:
    """Joins imported bodies in one Fusion, from which the subgraphs of a region are then cut."""

    def __init__(self, operands: Tensors, rows: Sequence[TensorType] = ()) -> None:
        self._joint = Fusion("body")
        self.inputs = [add_input(self._joint, t) for t in (*(x.type for x in operands), *rows)]
        self.constants: list[TensorView] = []  # in the Fusion around the region
        self._constant_inputs: list[TensorView] = []

    def call(self, body: _Body, operands: Tensors) -> Tensors:
        """Copy `body`, for these operands, and return its results."""
        own, count = body.fusion.inputs, len(body.constants)
        cloner = Cloner("body", [], self._copy)
        cloner.fusion = self._joint
        exprs = [x for x in body.fusion.exprs() if _is_constant(x)]
        for tensor, value in zip(own, body.constants, strict=False):
            known = GlueOp((), "constant", lambda value=value: [value], (tensor.type,))
            cloner.moved[tensor] = self._pass_in(known)
        cloner.moved.update({expr.output: self._pass_in(expr) for expr in exprs})
        with FusionGuard(self._joint):
            for tensor, operand in zip(own[count:], operands, strict=True):
                cloner.moved[tensor] = wrap_key_data(operand, tensor.type)
            return list(map(key_data, cloner.clones_of(body.fusion.outputs)))

    def finish(self, results: Sequence[Tensors]) -> list[Subgraph]:
        """Return a subgraph for each list of results. All have the same inputs."""
        inputs = [*self._constant_inputs, *self.inputs]
        return [Subgraph(Cloner("body", inputs).finish(outputs)) for outputs in results]

    def _pass_in(self, definition: Expr) -> TensorView:
        """Define a constant outside the region, and return what stands for it inside."""
        [outside] = redefine(definition, ())
        self.constants.append(key_data(outside))
        self._constant_inputs.append(add_input(self._joint, self.constants[-1].type))
        with FusionGuard(self._joint):
            return wrap_key_data(self._constant_inputs[-1], outside.type)

    @staticmethod
    def _copy(expr: Expr, operands: Tensors) -> Tensors:
        match expr:
            case GlueOp(primitive="unwrap"):
                return [key_data(operands[0])]
            case GlueOp(primitive="optimization_barrier"):  # it is for XLA's passes
                return operands
        return redefine(expr, operands)


def _is_constant(expr: Expr) -> bool:
    return isinstance(expr, GlueOp) and expr.label == "constant"


def _platform_index(*, platforms: Any) -> Imported:
    number = primitives.branch_for_kernels(platforms)
    return _BY_PLATFORM if number is None else constant(number, dtypes.I32)


def _empty(*, dtype: Any, shape: Sequence[int] = (), memory_space: Any = None) -> Imported:
    """Fill what JAX leaves unset, such as the residuals of the branches that are not taken."""
    return constant(0, dtypes.DType(dtype), tuple(shape))


REGION_RULES.update(platform_index=_platform_index, empty=_empty, empty2=_empty)
