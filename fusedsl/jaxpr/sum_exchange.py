"""Centres the cotangent of weights that sum to one, so that their gradient cancels cleanly.

Where one weight dominates a row of `P`, the backward pass of `O = P @ V` subtracts two nearly equal
numbers, `dP - sum(P * dP)`, and keeps the rounding errors of both. The weights' tangents sum to
zero along each row, so a multiple of that sum may be added to the tangent of `O`:

    tangent_P @ V    ->    tangent_P @ V - sum(tangent_P) * O

Transposed, `dP` becomes `dP - sum(dO * O)`. That short sum is `sum(P * dP)` with its nested sums
exchanged. It takes the bulk away first, and the long sum then adds up only what it missed.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from fusedsl.frontend.equations import elements, extents
from fusedsl.ir.dtypes import F32, F64
from fusedsl_primitives import Replacement, bind, dependents, open_jaxpr, variables, with_replaced


class Weights(NamedTuple):
    """An array that sums to one along `axes`."""

    array: Var
    axes: frozenset[int]


# Gives the positions of the equations whose results follow from a matmul that is never stored.
FindTiled = Callable[[Jaxpr], Collection[int]]


def exchange_sums(joint: Jaxpr, is_tangent: Sequence[bool], find_tiled: FindTiled) -> Jaxpr:
    """Rewrite the matmuls of a JVP, in which no equation makes both a primal and a tangent."""
    tangents, graph = dependents(joint, is_tangent), Graph(joint)
    dots = [(n, eqn) for n, eqn in enumerate(joint.eqns) if eqn.primitive.name == "dot_general"]
    primals = [eqn for _, eqn in dots if tangents.isdisjoint(eqn.outvars)]
    primals = [eqn for eqn in primals if graph.weights_of(eqn, 0) or graph.weights_of(eqn, 1)]
    if not primals:
        return joint
    early = [eqn for eqn in joint.eqns if tangents.isdisjoint(eqn.outvars)]
    results = [var for var in variables(joint.outvars) if var not in tangents]
    positions = find_tiled(joint.replace(eqns=early, outvars=results))
    tiled = {var for n in positions for var in early[n].outvars}
    replacements, earlier = {}, []
    for position, eqn in dots:
        if any(eqn is primal for primal in primals) and not tiled.isdisjoint(variables(eqn.invars)):
            earlier.append(eqn)
        elif replacement := _replacement_for(eqn, earlier, graph):
            replacements[position] = replacement
    return with_replaced(joint, replacements) if replacements else joint


class Graph:
    """Follows the values of a jaxpr back to the equations that make them."""

    def __init__(self, joint: Jaxpr) -> None:
        self.producers = {var: eqn for eqn in joint.eqns for var in eqn.outvars}

    def operands(self, atom: Any, primitive: str, **params: Any) -> Sequence[Any]:
        """Return the operands of the equation that makes `atom`, or none if it is another kind."""
        eqn = self.producers.get(atom) if isinstance(atom, Var) else None
        is_match = eqn and eqn.primitive.name == primitive and params.items() <= eqn.params.items()
        return eqn.invars if eqn and is_match else ()

    def pair(self, atom: Any, primitive: str) -> Sequence[Any]:
        """Return the two operands behind `atom`, or two Nones if another primitive makes it."""
        return self.operands(atom, primitive) or (None, None)

    def summed_axes(self, total: Any, terms: Any) -> frozenset[int]:
        """Return `axes` if `total` is `terms.sum(axes, keepdims=True)`, and else none."""
        found, source = self._sum_behind(total)
        axes = frozenset(found)
        kept = [1 if axis in axes else n for axis, n in enumerate(extents(terms.aval))]
        return axes if source is terms and extents(total.aval) == kept else frozenset()

    def _sum_behind(self, total: Any) -> tuple[Sequence[int], Any]:
        """Return the axes and the terms of the sum that `total` is, but for axes of length one."""
        while view := self.operands(total, "broadcast_in_dim"):
            axes = list(self.producers[total].params["broadcast_dimensions"])
            if elements(view[0].aval) != elements(total.aval) or axes != sorted(axes):
                break
            total = view[0]
        terms = self.operands(total, "reduce_sum")
        return (self.producers[total].params["axes"], terms[0]) if terms else ((), None)

    def weights_of(self, dot: JaxprEqn, side: int) -> Weights | None:
        """Return the operand on that side of `dot`, if it is divided by its sum along K."""
        array: Any = dot.invars[side]
        axes = frozenset(dot.params["dimension_numbers"][0][side])
        is_wide = {x.aval.dtype for x in (array, *dot.outvars)} in ({F32}, {F64})  # type: ignore[union-attr]
        terms, total = self.pair(self._without_rule(array), "div")
        if terms is not None and is_wide and axes and self.summed_axes(total, terms) == axes:
            return Weights(array, axes)
        return None

    def _without_rule(self, atom: Any) -> Any:
        """Look through a call that returns its operand, and serves only to carry a custom rule."""
        if not (operands := self.operands(atom, "custom_jvp_call")):
            return atom
        call = self.producers[atom]
        body, _ = open_jaxpr(call.params["call_jaxpr"])
        result = body.outvars[call.outvars.index(atom)]
        pairs = zip(operands, body.invars, strict=False)
        return next((x for x, own in pairs if own is result), atom)

    def sums_to_zero(self, tangent: Any, weights: Weights) -> bool:
        """Tell whether `tangent` is that of a normalization, which a custom rule may not give."""
        return self._is_of_quotient(tangent, weights) or self._is_projection(tangent, weights)

    def _is_of_quotient(self, tangent: Any, weights: Weights) -> bool:
        """Match `de / l + -sum(de) * e * l**-2`, where the weights are `e / l`."""
        terms, total = self.pair(weights.array, "div")
        first, second = self.pair(tangent, "add_any")
        (moved, divisor), (product, power) = self.pair(first, "div"), self.pair(second, "mul")
        negated, factor = self.pair(product, "mul")
        if terms is None or divisor is not total or factor is not terms:
            return False
        is_squared = any(x is total for x in self.operands(power, "integer_pow", y=-2))
        sums = self.operands(negated, "neg")
        return is_squared and any(self.summed_axes(x, moved) == weights.axes for x in sums)

    def _is_projection(self, tangent: Any, weights: Weights) -> bool:
        """Match `p * (dx - sum(p * dx))`, where the weights are `p`."""
        factor, difference = self.pair(tangent, "mul")
        moved, mean = self.pair(difference, "sub")
        if factor is not weights.array or moved is None:
            return False
        terms = self._sum_behind(mean)[1]
        is_weighted = list(self.operands(terms, "mul")) == [factor, moved]
        return is_weighted and self.summed_axes(mean, terms) == weights.axes


def _replacement_for(
    dot: JaxprEqn, primals: Sequence[JaxprEqn], graph: Graph
) -> Replacement | None:
    """Return what replaces `dot`, if it is the tangent of one of `primals` along its weights."""
    for primal in (eqn for eqn in primals if eqn.params == dot.params):
        for side, tangent in enumerate(dot.invars):
            if primal.invars[1 - side] is not dot.invars[1 - side]:
                continue
            weights, result = graph.weights_of(primal, side), primal.outvars[0]
            if weights and graph.sums_to_zero(tangent, weights):
                reads = variables([*dot.invars, result])
                return Replacement(reads, partial(_centre_tangent, dot, side, result))
    return None


def _centre_tangent(dot: JaxprEqn, side: int, result: Var, values: Mapping[Var, Any]) -> list[Any]:
    """Compute `tangent_P @ V - sum(tangent_P) * O`, with the tangent on the given `side`."""
    operands = [values[x] if isinstance(x, Var) else x.val for x in dot.invars]
    total, product = sum_along_k(operands[side], dot, side), values[result]
    batch = dot.params["dimension_numbers"][1][side]
    first = len(batch) if side else total.ndim  # of the axes that only the other operand has
    total = lax.expand_dims(total, range(first, first + product.ndim - total.ndim))
    return [bind(dot, *operands)[0] - total * finite_part(product)]


def sum_along_k(x: Any, dot: JaxprEqn, side: int) -> Any:
    """Sum `x` as `dot` sums its operand on that side, and put the batch axes first as it does."""
    summed, batch = (list(pair[side]) for pair in dot.params["dimension_numbers"])
    kept = [axis for axis in range(x.ndim) if axis not in summed]
    order = [*batch, *(axis for axis in kept if axis not in batch)]
    return lax.transpose(x.sum(summed), [kept.index(axis) for axis in order])


def finite_part(result: Any) -> Any:
    """Zero what is not finite. Any multiple of a row will do, and these would spread NaN."""
    return lax.select(lax.is_finite(result), result, lax.full_like(result, 0))
