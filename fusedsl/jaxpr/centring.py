"""Does what `sum_exchange.py` does for a gradient that JAX has already transposed, inside `fuse`.

    dP = dO @ V.T    ->    dP = dO @ V.T - sum(dO * O)

That changes nothing if what follows `dP` is linear, and zero for a row of ones. Each version of JAX
writes the backward pass of a normalization differently, so a row of ones is followed through it.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from fusedsl.frontend.equations import elements, extents
from fusedsl.jaxpr.sum_exchange import FindTiled, Graph, Weights, finite_part, sum_along_k
from fusedsl_primitives import Replacement, bind, variables, with_replaced


class _Monomial(NamedTuple):
    """`sign * e**terms * l**total * dP**degree`, for weights `e / l` and a `dP` of ones."""

    sign: int = 1
    terms: int = 0
    total: int = 0
    degree: int = 0

    def times(self, other: "_Monomial") -> "_Monomial":
        powers = (a + b for a, b in zip(self[1:], other[1:], strict=True))
        return _Monomial(self.sign * other.sign, *powers)

    def power(self, exponent: int) -> "_Monomial":
        return _Monomial(self.sign ** abs(exponent), *(exponent * a for a in self[1:]))


_MINUS = _Monomial(sign=-1)
_COMPARING = frozenset(
    {"eq", "ne", "ge", "gt", "le", "lt"}
    | {kind + end for kind in ("", "cum", "reduce_", "reduce_window_") for end in ("max", "min")}
)


def centre_cotangents(jaxpr: Jaxpr, find_tiled: FindTiled) -> Jaxpr:
    """Centre the cotangents in a flat jaxpr, of those weights that are never stored."""
    tiled = cache(lambda: {var for n in find_tiled(jaxpr) for var in jaxpr.eqns[n].outvars})
    graph, replacements = Graph(jaxpr), {}
    weighted: list[tuple[JaxprEqn, int, Weights]] = []  # each matmul so far, with its weights
    for place, eqn in enumerate(jaxpr.eqns):
        if (dot := _matmul_behind(eqn, graph)) is None:
            continue
        for primal, side, weights in weighted:
            is_its_cotangent = (
                dot is not primal  # which a transpose of it leads back to
                and dot.invars[1] is primal.invars[1 - side]
                and dot.invars[0].aval.strip_weak_type() == primal.outvars[0].aval.strip_weak_type()
                and eqn.outvars[0].aval == weights.array.aval
                and _column_axes(eqn, dot) == weights.axes
            )
            if not (is_its_cotangent and _cancels_ones(jaxpr, eqn.outvars[0], weights, graph)):
                continue
            if weights.array in tiled() and not _is_compared(jaxpr, eqn.outvars[0]):
                reads = variables([*dot.invars, *primal.outvars])
                centre = partial(_centre_cotangent, eqn, dot, primal.outvars[0])
                replacements[place] = Replacement(reads, centre)
        if eqn is dot:
            weighted += [(dot, side, x) for side in (0, 1) if (x := graph.weights_of(dot, side))]
    return with_replaced(jaxpr, replacements) if replacements else jaxpr


def _matmul_behind(eqn: JaxprEqn, graph: Graph) -> JaxprEqn | None:
    """Return the matmul that `eqn` is, or that it transposes."""
    if eqn.primitive.name == "transpose" and graph.operands(eqn.invars[0], "dot_general"):
        return graph.producers[eqn.invars[0]]  # type: ignore[index]
    return eqn if eqn.primitive.name == "dot_general" else None


def _column_axes(eqn: JaxprEqn, dot: JaxprEqn) -> set[int]:
    """Return the axes of `eqn`'s result that only the right operand of `dot` has."""
    (summed, _), _ = dot.params["dimension_numbers"]
    rows = len(extents(dot.invars[0].aval)) - len(summed)
    order = eqn.params.get("permutation", range(len(extents(dot.outvars[0].aval))))
    return {axis for axis, source in enumerate(order) if source >= rows}


def _is_compared(jaxpr: Jaxpr, cotangent: Var) -> bool:
    """Tell whether an array that follows from `cotangent` is compared, or has an extremum taken.

    Its gradient may compute it again where there is no `O` to centre with, and needs the same bits.
    """
    following = {cotangent}
    for eqn in jaxpr.eqns:
        if operands := following.intersection(variables(eqn.invars)):
            if eqn.primitive.name in _COMPARING and any(elements(x.aval) > 1 for x in operands):
                return True
            following.update(eqn.outvars)
    return False


def _cancels_ones(jaxpr: Jaxpr, cotangent: Var, weights: Weights, graph: Graph) -> bool:
    """Tell whether every path from `cotangent` ends in a sum that is zero for a row of ones."""
    known = {graph.operands(weights.array, "div")[0]: _Monomial(terms=1)}
    known[cotangent] = _Monomial(degree=1)
    linear = {cotangent}
    for eqn in jaxpr.eqns:
        operands = [known.get(x) if isinstance(x, Var) else None for x in eqn.invars]
        match eqn.primitive.name, operands:
            case "add" | "add_any", [_Monomial(degree=1) as a, b] if b == a.times(_MINUS):
                continue
            case "sub", [_Monomial(degree=1) as a, b] if b == a:
                continue
        result = None if None in operands else _monomial_of(eqn, operands, weights)
        is_reached = not linear.isdisjoint(variables(eqn.invars))
        if is_reached and not (result and result.degree == 1):
            return False
        if result:
            known[eqn.outvars[0]] = result
            linear.update(eqn.outvars if is_reached else ())
    return linear.isdisjoint(variables(jaxpr.outvars))


def _monomial_of(eqn: JaxprEqn, operands: Sequence[Any], weights: Weights) -> _Monomial | None:
    whole = extents(weights.array.aval)
    match eqn.primitive.name, operands:
        case "mul", [a, b]:
            return a.times(b)
        case "div", [a, b] if not b.degree:
            return a.times(b.power(-1))
        case "integer_pow", [a] if not a.degree:
            return a.power(eqn.params["y"])
        case "neg", [a]:
            return a.times(_MINUS)
        case "reduce_sum", [a] if a.terms == 1 and extents(eqn.invars[0].aval) == whole:
            is_of_rows = set(eqn.params["axes"]) == weights.axes
            return a.times(_Monomial(terms=-1, total=1)) if is_of_rows else None
        case "reduce_sum" | "reshape" | "broadcast_in_dim", [a] if _keeps_rows(eqn, weights):
            return a
    return None


def _keeps_rows(eqn: JaxprEqn, weights: Weights) -> bool:
    """Tell whether `eqn` takes one number for each row, and leaves it with that row."""
    whole = extents(weights.array.aval)
    kept = [axis for axis in range(len(whole)) if axis not in weights.axes]
    bare, unit = [whole[a] for a in kept], [n if a in kept else 1 for a, n in enumerate(whole)]
    before, after = extents(eqn.invars[0].aval), extents(eqn.outvars[0].aval)
    if eqn.primitive.name == "broadcast_in_dim":
        axes = list(eqn.params["broadcast_dimensions"])
        is_aligned = (before, axes) in ((bare, kept), (unit, list(range(len(whole)))))
        return is_aligned and after in (unit, whole)
    return before in (bare, unit) and after in (bare, unit) and not eqn.params.get("dimensions")


def _centre_cotangent(
    eqn: JaxprEqn, dot: JaxprEqn, result: Var, values: Mapping[Var, Any]
) -> list[Any]:
    """Compute `dO @ V.T - sum(dO * O)`, and transposes it if `eqn` does."""
    cotangent, other = (values[x] if isinstance(x, Var) else x.val for x in dot.invars)
    means = sum_along_k(cotangent * finite_part(values[result]), dot, 0)
    [product] = bind(dot, cotangent, other)
    centred = product - lax.expand_dims(means, range(means.ndim, product.ndim))
    return [centred] if eqn is dot else bind(eqn, centred)
