"""Online softmax: lets a sum advance beside the maximum that it is measured from, in one pass.

    m = max(x)                  m, s = OnlineReduction(key x, term exp(u))
    total = sum(exp(x - m))  -> total = s * exp(pivot(m) - m)

The last factor is 1 unless `m` is not finite. A matmul can be the sum, as in `softmax(s) @ v`:
that is flash attention. match.py finds sums, derive.py their repairs, and ir/online.py runs them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fusedsl.errors import Refusal
from fusedsl.ir import online
from fusedsl.ir.dtypes import BOOL, FLOATS, DType, widened
from fusedsl.ir.fusion import Expr, Fusion, FusionGuard, describe, located_at
from fusedsl.ir.matmul import Dot, is_matmul
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.online import Formula, OnlineReduction, Repair, call, number, renumber, variables_in
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import apply, convert, where
from fusedsl.ops.reductions import reduce
from fusedsl.passes.matching import leaves_cache
from fusedsl.passes.mutator import Mutator
from fusedsl.passes.online.match import Anchor, Chain, Layer, find_anchor, is_extremum, take_apart
from fusedsl.passes.spaces import Placed, Space, flat, over
from fusedsl.support import limits

if TYPE_CHECKING:
    from fusedsl.passes.online.derive import Derivation


class _Candidate(NamedTuple):
    expr: ReductionOp
    extremum: TensorView
    is_urgent: bool  # whether a pass over its terms is costly
    chain: Chain | Refusal


class _Plan(NamedTuple):
    chain: Chain
    derivation: Derivation


def make_online(fusion: Fusion, cache_bytes: int) -> Fusion:
    candidates = list(_candidates(fusion.exprs(), cache_bytes))
    urgent = {candidate.extremum for candidate in candidates if candidate.is_urgent}
    if not urgent:
        return fusion
    mutator, extrema = Mutator(), dict[Hashable, TensorView]()
    groups: dict[Hashable, list[_Plan]] = defaultdict(list)
    for expr, _, _, chain in (c for c in candidates if c.extremum in urgent):
        plan = _make_plan(chain)
        if isinstance(plan, Refusal):
            with FusionGuard(fusion), located_at(expr.location):
                mutator.register(expr.output, define(replace(expr, why_not_online=plan.reason))[0])
        else:
            alone = expr if is_matmul(expr) else None
            groups[plan.chain.space, plan.chain.key, plan.derivation.frame, alone].append(plan)
    for plans in groups.values():
        with FusionGuard(fusion), located_at(plans[0].chain.expr.location):
            for old, new in _Rewrite(plans, extrema).replacements():
                mutator.register(old, new)
    return mutator(fusion)


def why_waiting(exprs: Iterable[Expr | None]) -> list[str]:
    """Return a sentence for the report on each sum that takes a pass after its extremum's."""
    return [
        f"the {expr.label} at {describe(expr.location)} waits for an extremum: "
        f"{expr.why_not_online}"
        for expr in exprs
        if isinstance(expr, ReductionOp) and expr.why_not_online
    ]


def _candidates(exprs: Sequence[Expr], cache_bytes: int) -> Iterator[_Candidate]:
    waiting = _dependents(exprs, [t for expr in exprs for t in expr.outputs if is_extremum(t)])
    places = {tensor: place for place, expr in enumerate(exprs) for tensor in expr.outputs}

    def search(expr: ReductionOp, side: int, space: Space) -> _Candidate | None:
        anchor = find_anchor(space, space.place(expr.inputs[side], space.layout), waiting)
        if anchor is None:
            return None
        if not is_matmul(expr) and len(anchor.source.axes) < len(space.extents):
            return None  # its keys are few beside its terms, so a pass over them costs little
        extremum = anchor.extremum.tensor
        late = _dependents(exprs[places[extremum] : places[expr.output]], [extremum])
        chain = take_apart(expr, space, anchor, side, late)
        is_costly = is_matmul(expr) or leaves_cache(expr, cache_bytes)
        return _Candidate(expr, extremum, is_costly or _comes_from_a_matmul(anchor), chain)

    for expr in exprs:
        if isinstance(expr, ReductionOp) and (is_matmul(expr) or _is_float_sum(expr)):
            sides = (side for side, x in enumerate(expr.inputs) if x in waiting)
            found = (Space.explore(expr, functools.partial(search, expr, side)) for side in sides)
            if candidate := next(filter(None, found), None):
                yield candidate


def _dependents(exprs: Iterable[Expr], sources: Iterable[TensorView]) -> set[TensorView]:
    found = set(sources)
    for expr in exprs:
        if not found.isdisjoint(expr.inputs):
            found.update(expr.outputs)
    return found


def _is_float_sum(expr: ReductionOp) -> bool:
    return expr.monoid in [BinaryReduction("add", dtype) for dtype in FLOATS]


def _comes_from_a_matmul(anchor: Anchor) -> bool:
    """Tell whether the key is a matmul's result, which each pass over it might recompute."""
    stack, size = [anchor.subject.tensor], anchor.subject.tensor.size
    seen = set(stack)
    while stack and len(seen) <= limits.KERNEL_OPERATIONS:
        expr = stack.pop().definition
        if is_matmul(expr):
            return True
        if expr is not None and not isinstance(expr, ReductionOp):
            stack += (new := [x for x in expr.inputs if x.size == size and x not in seen])
            seen.update(new)
    return False


def _make_plan(chain: Chain | Refusal) -> _Plan | Refusal:
    if isinstance(chain, Refusal):
        return chain
    from fusedsl.passes.online.derive import derive  # sympy is slow to import

    derivation = derive(chain.formula, chain.anchor.relation, chain.late)
    if isinstance(derivation, Refusal):
        return derivation
    is_weighted = chain.weight or not all(layer.is_factor for layer in chain.layers)
    if is_weighted and _has_poles(chain.formula):
        return Refusal("an underflow makes its terms NaN, and their weights hide which")
    return _Plan(chain, derivation)


def _has_poles(formula: Formula) -> bool:
    """Tell whether an underflow far from the pivot makes the term NaN, as in `p * log(p)`."""
    calls = (part for part in online.parts_of(formula) if isinstance(part, online.Call))
    return any(x.operation in ("log", "div") and 0 in variables_in(x.operands[-1]) for x in calls)


class _OnTensors:
    constant = staticmethod(lambda value, dtype: constant(value, dtype, ()))
    compute = staticmethod(apply)


class _Rewrite:
    """Rewrites the sums that share a key as one online reduction and the arithmetic after it."""

    def __init__(self, plans: Sequence[_Plan], extrema: dict[Hashable, TensorView]) -> None:
        self.plans, self.extrema = plans, extrema
        self.first, self.frame = plans[0].chain, plans[0].derivation.frame
        self.space, self.key = self.first.space, self.first.key
        self.kept = self.space.kept(self.space.all_axes)
        carried = [node for plan in plans for node in _carried_variables(plan).values()]
        layers = (layer for plan in plans for layer in plan.chain.layers)
        weights = [layer.operand for layer in layers if layer.operand and not layer.is_factor]
        # A carried value may be a weight too, and a weight the key itself.
        self.operands = [self.key, *dict.fromkeys([*carried, *weights])]
        self.carried = len(set(carried))
        types = [x.tensor.dtype for x in self.operands] + [p.chain.expr.output.dtype for p in plans]
        self.dtype: DType = max((widened(t) for t in types if t != BOOL), key=lambda t: t.itemsize)

    def replacements(self) -> Iterator[tuple[TensorView, TensorView]]:
        terms: dict[Formula, int] = {}
        repairs: dict[int, Repair] = {}
        places = [self._add_terms(plan, terms, repairs) for plan in self.plans]
        own, *sums = self._reduction(tuple(terms), tuple(repairs.values()))
        extremum = self._extremum(self.frame.extremum)
        if not self.first.weight:
            yield extremum.tensor, self.space.arrange(over(own, self.kept), extremum.layout)
        pivot = self.frame.pivot(_OnTensors, self._widen(extremum))
        for plan, place in zip(self.plans, places, strict=True):
            old = plan.chain.expr.output
            total = self._finish_sum(plan, [sums[k] for k in place], pivot)
            layout = tuple(g for g in self.space.layout if self.space.reduced.isdisjoint(g))
            yield old, self.space.arrange(over(convert(total, old.dtype), self.kept), layout)

    def _add_terms(
        self, plan: _Plan, terms: dict[Formula, int], repairs: dict[int, Repair]
    ) -> list[int]:
        """Add the plan's terms that `terms` lacks, and return the positions of all of them."""
        carried = _carried_variables(plan)
        numbers = {0: 0} | {k: self.operands.index(x, 1) for k, x in carried.items()}
        layers, places = plan.chain.layers, []
        for function in plan.derivation.basis:
            term = functools.reduce(self._wrap_in_layer, layers, renumber(function, numbers))
            if (room := _headroom(plan.chain)) > 1:
                term = call("mul", term, number(1 / room))
            places.append(terms.setdefault(term, len(terms)))
        for place, repair in zip(places, plan.derivation.repairs, strict=True):
            repairs[place] = tuple((places[old], renumber(x, numbers)) for old, x in repair)
        return places

    def _wrap_in_layer(self, term: Formula, layer: Layer) -> Formula:
        if layer.is_factor or layer.operand is None:
            return term
        operand = self.operands.index(layer.operand, 1)
        if not layer.is_mask:
            return call(layer.operation, term, operand)
        yes, no = (term, number(0)) if layer.operation == "where" else (number(0), term)
        return call("select", operand, yes, no)

    def _reduction(
        self, terms: tuple[Formula, ...], repairs: tuple[Repair, ...]
    ) -> tuple[TensorView, ...]:
        space, monoid = self.space, self.first.expr.monoid
        nodes = [*self.operands, *filter(None, [self.first.weight])]
        operands = tuple(space.spread(node, space.all_axes) for node in nodes)
        types, dot = tuple(x.dtype for x in operands), monoid if isinstance(monoid, Dot) else None
        online = OnlineReduction(self.frame, self.dtype, types, self.carried, terms, repairs, dot)
        return define(ReductionOp(operands, online, tuple(sorted(space.reduced))))

    def _extremum(self, operation: str) -> Placed:
        """Return the key's "max" or "min", on its own axes. The user's is reused if it is that."""
        anchor, own = self.first.anchor, flat(self.key.layout)
        if self.key == anchor.source and anchor.extremum.label == operation:
            return anchor.extremum
        key = self.space.spread(self.key, own)
        axes = tuple(sorted(map(own.index, self.space.reduced)))
        if (name := (operation, self.key.tensor, key.shape, axes)) not in self.extrema:
            self.extrema[name] = reduce(operation, key, axes)
        return over(self.extrema[name], [axis for axis in own if axis not in self.space.reduced])

    def _result(self, node: Placed) -> TensorView:
        return self.space.spread(node, self.kept)

    def _widen(self, node: Placed) -> TensorView:
        return convert(self._result(node), self.dtype)

    def _finish_sum(self, plan: _Plan, sums: Sequence[TensorView], pivot: TensorView) -> TensorView:
        chain = plan.chain
        values = [None, *(self._variable(node, pivot) for node in chain.variables)]
        factors = (
            online.evaluate(x, _OnTensors, values, self.dtype) for x in plan.derivation.factors
        )
        parts = (apply("mul", *pair) for pair in zip(sums, factors, strict=True))
        total = functools.reduce(operator.add, parts)
        if _has_poles(chain.formula):
            witness = self._term_at(chain, self.frame.opposite)
            total = apply("select", apply("is_finite", witness), total, witness)
        for end in _ends_that_hide_nans(plan):
            witness = self._term_at(chain, end)
            total = apply("select", apply("eq", witness, witness), total, witness)
        is_scaled = True  # by what may be infinite, although a mask hides every term
        for depth, layer in enumerate(chain.layers):
            if layer.is_factor:
                factor = [self._widen(layer.operand)] if layer.operand else []
                total = apply(layer.operation, total, *factor)
                is_scaled = is_scaled or bool(layer.operand and layer.operand.axes)
            elif layer.is_mask and is_scaled:
                has_terms = self._reduce_terms("or", *self._visible_terms(chain.layers[depth:]))
                total = apply("select", has_terms, total, sums[0])
                is_scaled = False
        return apply("mul", total, _headroom(chain))

    def _variable(self, node: Placed, pivot: TensorView) -> TensorView:
        space = self.space
        if not space.varies(node):
            return self._widen(node)
        operands = [pivot if space.varies(x) else self._widen(x) for x in space.operands(node)]
        return apply(node.operation or "", *operands)

    def _term_at(self, chain: Chain, end: str) -> TensorView:
        """Compute the core by the user's own operations, for the "max" or "min" visible key."""
        if any(layer.is_mask for layer in chain.layers):
            shown, axes = self._visible_terms(chain.layers)
            hidden = -math.inf if end == "max" else math.inf
            keys = where(shown, self.space.spread(self.key, axes), hidden)
            key = self._reduce_terms(end, keys, axes)
        else:
            key = self._result(self._extremum(end))

        def compute(node: Placed) -> TensorView:
            if node == chain.anchor.subject:
                return key
            if not self.space.varies(node):
                return self._result(node)
            operands = map(compute, self.space.operands(node))
            return apply(node.operation or "", *operands, dtype=node.tensor.dtype)

        return convert(compute(chain.core), self.dtype)

    def _visible_terms(self, layers: Sequence[Layer]) -> tuple[TensorView, list[int]]:
        """Return where all the masks among `layers` let a term through, and on which axes."""
        masks = [(x.operation, x.operand) for x in layers if x.is_mask and x.operand]
        axes = sorted(self.key.axes.union(*(mask.axes for _, mask in masks)))
        spread: list[Any] = [(how, self.space.spread(mask, axes)) for how, mask in masks]
        shown = (mask if how == "where" else ~mask for how, mask in spread)
        return functools.reduce(operator.and_, shown), axes

    def _reduce_terms(self, operation: str, x: TensorView, axes: list[int]) -> TensorView:
        """Reduce `x`, which lies on `axes`, over the summed ones."""
        found = reduce(operation, x, [axes.index(axis) for axis in self.space.reduced])
        return self._result(over(found, self.space.kept(axes)))


def _ends_that_hide_nans(plan: _Plan) -> list[str]:
    """Return the extrema of the key at which a term may be NaN although the rescaled sum is not.

    In `exp((x - max(x)) * t)`, an infinite maximum makes its own term NaN. The rescaled sum has
    that NaN as `0 * inf` only if terms fade away from the user's extremum, which a negative `t`
    reverses. In `exp(u) * u`, a far key's `u` may overflow only from the final pivot.
    """
    frame, anchor = plan.derivation.frame, plan.chain.anchor
    may_be_mirrored = anchor.is_scaled or anchor.extremum.label != frame.extremum
    ends = [frame.extremum] if _carried_variables(plan) else []
    return [*ends, frame.opposite] if may_be_mirrored or plan.derivation.basis[1:] else ends


def _headroom(chain: Chain) -> float:
    """Return the power of two that terms are divided by, so that no sum of weights overflows.

    Weights are often huge where keys are masked, as in `sum(softmax(x) * x)`, and no repair could
    fade an infinity. A matmul gets none: its terms must be those of its sibling, to share them.
    """
    is_weighted = any(layer.is_weight for layer in chain.layers)
    return 2.0 ** chain.space.terms.bit_length() if is_weighted and not chain.weight else 1.0


def _carried_variables(plan: _Plan) -> dict[int, Placed]:
    """Return the variables that the terms need, such as a temperature, by their numbers."""
    needed = set().union(*map(variables_in, plan.derivation.basis)) - {0}
    return {k: plan.chain.variables[k - 1] for k in sorted(needed)}
