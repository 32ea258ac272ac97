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

from fusedsl.ir.dtypes import F32, F64
from fusedsl.segment.equations import elements, extents, is_large_product, made_in_tiles
from fusedsl_primitives import (
    Replacement,
    bind,
    dependents,
    open_jaxpr,
    variables,
    with_replaced,
)


class Weights(NamedTuple):
    """An array that sums to one along `axes`."""

    array: Var
    axes: frozenset[int]


def exchange_sums(
    joint: Jaxpr, is_tangent: Sequence[bool], left_to_xla: Callable[[Jaxpr], Collection[int]]
) -> Jaxpr:
    """Rewrites the products of a JVP, in which no equation makes both a primal and a tangent."""
    if not any(map(is_large_product, joint.eqns)):
        return joint
    tangents = dependents(joint, is_tangent)
    early = [eqn for eqn in joint.eqns if tangents.isdisjoint(eqn.outvars)]
    results = [var for var in variables(joint.outvars) if var not in tangents]
    left = left_to_xla(joint.replace(eqns=early, outvars=results))
    tiled = made_in_tiles(eqn for place, eqn in enumerate(early) if place not in left)
    graph, replacements = Graph(joint), {}
    dots: list[JaxprEqn] = []  # the primal ones so far
    for place, eqn in enumerate(joint.eqns):
        if eqn.primitive.name != "dot_general":
            continue
        if tangents.isdisjoint(eqn.outvars):
            dots += [eqn] if not tiled.isdisjoint(variables(eqn.invars)) else []
        elif replacement := _centring(eqn, dots, graph):
            replacements[place] = replacement
    return with_replaced(joint, replacements) if replacements else joint


class Graph:
    """Follows the values of a jaxpr back to the equations that make them."""

    def __init__(self, joint: Jaxpr) -> None:
        self.producers = {var: eqn for eqn in joint.eqns for var in eqn.outvars}

    def operands(self, atom: Any, primitive: str, **params: Any) -> Sequence[Any]:
        """Returns the operands of the equation that makes `atom`, or none if it is another kind."""
        eqn = self.producers.get(atom) if isinstance(atom, Var) else None
        is_match = eqn and eqn.primitive.name == primitive and params.items() <= eqn.params.items()
        return eqn.invars if eqn and is_match else ()

    def summed_axes(self, total: Any, terms: Any) -> frozenset[int]:
        """Returns `axes` if `total` is `terms.sum(axes, keepdims=True)`, and else none."""
        found, source = self._sum_behind(total)
        axes = frozenset(found)
        kept = [1 if axis in axes else n for axis, n in enumerate(extents(terms.aval))]
        return axes if source is terms and extents(total.aval) == kept else frozenset()

    def _sum_behind(self, total: Any) -> tuple[Sequence[int], Any]:
        """Returns the axes and the terms of the sum that `total` is, but for axes of length one."""
        while (view := self.operands(total, "broadcast_in_dim")) and (
            elements(view[0].aval) == elements(total.aval)
            and _is_sorted(self.producers[total].params["broadcast_dimensions"])
        ):
            total = view[0]
        terms = self.operands(total, "reduce_sum")
        return (self.producers[total].params["axes"], terms[0]) if terms else ((), None)

    def normalized_axes(self, weights: Any) -> frozenset[int]:
        """Returns `axes` if `weights` is `e / e.sum(axes, keepdims=True)`, and else none."""
        match self.operands(self._without_rule(weights), "div"):
            case terms, total:
                return self.summed_axes(total, terms)
        return frozenset()

    def weights_of(self, dot: JaxprEqn, side: int) -> Weights | None:
        """Returns the factor on that side of `dot`, if it sums to one along the summed axes."""
        array, axes = dot.invars[side], frozenset(dot.params["dimension_numbers"][0][side])
        is_wide = {x.aval.dtype for x in (array, *dot.outvars)} in ({F32}, {F64})  # type: ignore[attr-defined]
        if isinstance(array, Var) and is_wide and axes and self.normalized_axes(array) == axes:
            return Weights(array, axes)
        return None

    def _without_rule(self, atom: Any) -> Any:
        """Looks through a call that returns its operand, and serves only to carry a custom rule."""
        if not (operands := self.operands(atom, "custom_jvp_call")):
            return atom
        call = self.producers[atom]
        body, _ = open_jaxpr(call.params["call_jaxpr"])
        result = body.outvars[call.outvars.index(atom)]
        return next(
            (x for x, own in zip(operands, body.invars, strict=False) if own is result), atom
        )

    def sums_to_zero(self, tangent: Any, weights: Weights) -> bool:
        """Tells whether `tangent` is that of a normalization, which a custom rule may not give."""
        return self._is_of_quotient(tangent, weights) or self._is_projected(tangent, weights)

    def _is_of_quotient(self, tangent: Any, weights: Weights) -> bool:
        """Matches `de / l + -sum(de) * e * l**-2`, where the weights are `e / l`."""
        match self.operands(weights.array, "div"), self.operands(tangent, "add_any"):
            case (terms, total), (first, second):
                pass
            case _:
                return False
        match self.operands(first, "div"), self.operands(second, "mul"):
            case (moved, divisor), (product, power) if divisor is total:
                pass
            case _:
                return False
        match self.operands(product, "mul"), self.operands(power, "integer_pow", y=-2):
            case (negated, factor), (base,) if factor is terms and base is total:
                sums = self.operands(negated, "neg")
                return any(self.summed_axes(x, moved) == weights.axes for x in sums)
        return False

    def _is_projected(self, tangent: Any, weights: Weights) -> bool:
        """Matches `p * (dx - sum(p * dx))`, where the weights are `p`."""
        match self.operands(tangent, "mul"):
            case factor, difference if factor is weights.array:
                pass
            case _:
                return False
        match self.operands(difference, "sub"):
            case moved, mean:
                terms = self._sum_behind(mean)[1]
                is_weighted = list(self.operands(terms, "mul")) == [factor, moved]
                return is_weighted and self.summed_axes(mean, terms) == weights.axes
        return False


def _is_sorted(axes: Sequence[int]) -> bool:
    return list(axes) == sorted(axes)


def _centring(dot: JaxprEqn, primals: Sequence[JaxprEqn], graph: Graph) -> Replacement | None:
    """Returns what replaces `dot`, if it is the tangent of one of `primals` along its weights."""
    for primal in (eqn for eqn in primals if eqn.params == dot.params):
        for side, tangent in enumerate(dot.invars):
            if primal.invars[1 - side] is not dot.invars[1 - side]:
                continue
            weights, result = graph.weights_of(primal, side), primal.outvars[0]
            if weights and graph.sums_to_zero(tangent, weights):
                reads = variables([*dot.invars, result])
                return Replacement(reads, partial(_centred, dot, side, result))
    return None


def _centred(dot: JaxprEqn, side: int, result: Var, values: Mapping[Var, Any]) -> list[Any]:
    """Computes `tangent_P @ V - sum(tangent_P) * O`, with the tangent on the given `side`."""
    operands = [values[x] if isinstance(x, Var) else x.val for x in dot.invars]
    tangent, product = operands[side], values[result]
    summed, batch = (list(pair[side]) for pair in dot.params["dimension_numbers"])
    kept = [axis for axis in range(tangent.ndim) if axis not in summed]
    order = [*batch, *(axis for axis in kept if axis not in batch)]
    total = lax.transpose(tangent.sum(summed), [kept.index(axis) for axis in order])
    first = len(batch) if side else total.ndim  # of the axes that only the other factor has
    total = lax.expand_dims(total, range(first, first + product.ndim - total.ndim))
    return [bind(dot, *operands)[0] - total * finite_part(product)]


def finite_part(result: Any) -> Any:
    """Any multiple of a row will do, and an infinite one would turn its whole gradient into NaN."""
    return lax.select(lax.is_finite(result), result, lax.full_like(result, 0))
