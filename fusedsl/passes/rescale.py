"""Lets a sum advance beside the extremum that its terms are measured from, in one pass."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from fusedsl import limits
from fusedsl.errors import Refusal
from fusedsl.ir.base import Expr
from fusedsl.ir.dtypes import BOOL, FLOATS, DType, widened
from fusedsl.ir.formulas import (
    Call,
    Formula,
    call,
    evaluate,
    number,
    parts_of,
    renumbered,
    variables_in,
)
from fusedsl.ir.fusion import Fusion, FusionGuard, describe, located_at
from fusedsl.ir.monoids import Plain
from fusedsl.ir.mutator import Mutator
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.products import Dot
from fusedsl.ir.rescaling import Repair, Rescaled
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import apply, convert, where
from fusedsl.ops.reductions import reduce
from fusedsl.passes.chains import Anchor, Chain, Layer, find_anchor, is_extremum, take_apart
from fusedsl.passes.one_pass import leaves_cache
from fusedsl.passes.spaces import Placed, Space, flat, over

if TYPE_CHECKING:
    from fusedsl.passes.deriving import Derivation


@dataclass(eq=False, repr=False)
class Waiting(ReductionOp):
    """A sum that takes a pass of its own after its extremum's, since no other form was found."""

    reason: str


class _Candidate(NamedTuple):
    expr: ReductionOp
    extremum: TensorView
    is_urgent: bool  # whether a pass over its terms is costly
    chain: Chain | Refusal


class _Plan(NamedTuple):
    chain: Chain
    derivation: Derivation


def rescale_sums(fusion: Fusion, cache_bytes: int) -> Fusion:
    candidates = list(_candidates(fusion.exprs(), cache_bytes))
    urgent = {candidate.extremum for candidate in candidates if candidate.is_urgent}
    if not urgent:
        return fusion
    mutator, extrema = Mutator(), dict[Hashable, TensorView]()
    groups: dict[Hashable, list[_Plan]] = defaultdict(list)
    for expr, _, _, chain in (c for c in candidates if c.extremum in urgent):
        plan = _planned(chain)
        if isinstance(plan, Refusal):
            with FusionGuard(fusion), located_at(expr.location):
                waiting = Waiting(expr.inputs, expr.monoid, expr.axes, plan.reason)
                mutator.register(expr.output, define(waiting)[0])
        else:
            alone = expr if _is_product(expr) else None
            groups[plan.chain.space, plan.chain.key, plan.derivation.frame, alone].append(plan)
    for plans in groups.values():
        with FusionGuard(fusion), located_at(plans[0].chain.expr.location):
            for old, new in _Rewrite(plans, extrema).replacements():
                mutator.register(old, new)
    return mutator(fusion)


def why_waiting(exprs: Iterable[Expr | None]) -> list[str]:
    """For the report."""
    return [
        f"the {expr.label} at {describe(expr.location)} waits for an extremum: {expr.reason}"
        for expr in exprs
        if isinstance(expr, Waiting)
    ]


def _candidates(exprs: Sequence[Expr], cache_bytes: int) -> Iterator[_Candidate]:
    waiting = _following(exprs, [t for expr in exprs for t in expr.outputs if is_extremum(t)])
    places = {tensor: place for place, expr in enumerate(exprs) for tensor in expr.outputs}

    def search(expr: ReductionOp, side: int, space: Space) -> _Candidate | None:
        anchor = find_anchor(space, space.place(expr.inputs[side], space.layout), waiting)
        if anchor is None:
            return None
        if not _is_product(expr) and len(anchor.source.axes) < len(space.extents):
            return None  # its keys are few beside its terms, so a pass over them costs little
        is_urgent = _is_product(expr) or leaves_cache(expr, cache_bytes)
        extremum = anchor.extremum.tensor
        late = _following(exprs[places[extremum] : places[expr.output]], [extremum])
        chain = take_apart(expr, space, anchor, side, late)
        is_urgent = is_urgent or _is_made_by_a_product(space, anchor)
        return _Candidate(expr, extremum, is_urgent, chain)

    for expr in exprs:
        if isinstance(expr, ReductionOp) and (_is_product(expr) or _is_float_sum(expr)):
            sides = (side for side, x in enumerate(expr.inputs) if x in waiting)
            found = (Space.explore(expr, functools.partial(search, expr, side)) for side in sides)
            if candidate := next(filter(None, found), None):
                yield candidate


def _following(exprs: Iterable[Expr], sources: Iterable[TensorView]) -> set[TensorView]:
    found = set(sources)
    for expr in exprs:
        if not found.isdisjoint(expr.inputs):
            found.update(expr.outputs)
    return found


def _is_product(expr: Expr | None) -> bool:
    return isinstance(expr, ReductionOp) and isinstance(expr.monoid, Dot)


def _is_float_sum(expr: ReductionOp) -> bool:
    return expr.monoid in [Plain("add", dtype) for dtype in FLOATS]


def _is_made_by_a_product(space: Space, anchor: Anchor) -> bool:
    """Then it may never be stored, and each pass over it would make the product again."""
    stack, size = [anchor.subject.tensor], anchor.subject.tensor.size
    seen = set(stack)
    while stack and len(seen) <= limits.KERNEL_OPERATIONS:
        expr = stack.pop().definition
        if _is_product(expr):
            return True
        if expr is not None and not isinstance(expr, ReductionOp):
            stack += (new := [x for x in expr.inputs if x.size == size and x not in seen])
            seen.update(new)
    return False


def _planned(chain: Chain | Refusal) -> _Plan | Refusal:
    if isinstance(chain, Refusal):
        return chain
    from fusedsl.passes.deriving import derive  # sympy is slow to import

    derivation = derive(chain.formula, chain.anchor.relation, chain.late)
    if isinstance(derivation, Refusal):
        return derivation
    is_weighted = chain.weight or not all(layer.is_factor for layer in chain.layers)
    if is_weighted and _has_poles(chain.formula):
        return Refusal("an underflow makes its terms NaN, and their weights hide which")
    return _Plan(chain, derivation)


def _has_poles(formula: Formula) -> bool:
    """Whether a value that underflows far from the pivot makes it NaN, as in `p * log(p)`."""
    calls = (part for part in parts_of(formula) if isinstance(part, Call))
    return any(x.operation in ("log", "div") and 0 in variables_in(x.operands[-1]) for x in calls)


class _OnTensors:
    constant = staticmethod(lambda value, dtype: constant(value, dtype, ()))
    compute = staticmethod(apply)


class _Rewrite:
    """Sums with one key, as one reduction and the arithmetic after it."""

    def __init__(self, plans: Sequence[_Plan], extrema: dict[Hashable, TensorView]) -> None:
        self.plans, self.extrema = plans, extrema
        self.first, self.frame = plans[0].chain, plans[0].derivation.frame
        self.space, self.key = self.first.space, self.first.key
        self.kept = self.space.kept(self.space.all_axes)
        carried = [node for plan in plans for node in _carried(plan).values()]
        weights = [
            x.operand for p in plans for x in p.chain.layers if x.operand and not x.is_factor
        ]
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
        pivot = self.frame.pivot(_OnTensors, self._wide(extremum))
        for plan, place in zip(self.plans, places, strict=True):
            old = plan.chain.expr.output
            total = self._finished(plan, [sums[k] for k in place], pivot)
            layout = tuple(g for g in self.space.layout if self.space.reduced.isdisjoint(g))
            yield old, self.space.arrange(over(convert(total, old.dtype), self.kept), layout)

    def _add_terms(
        self, plan: _Plan, terms: dict[Formula, int], repairs: dict[int, Repair]
    ) -> list[int]:
        """Those that are not there yet. The result says where each of the plan's is."""
        numbers = {0: 0} | {k: self.operands.index(x, 1) for k, x in _carried(plan).items()}
        places = []
        for function in plan.derivation.basis:
            term = functools.reduce(self._inside, plan.chain.layers, renumbered(function, numbers))
            if (room := _headroom(plan.chain)) > 1:
                term = call("mul", term, number(1 / room))
            places.append(terms.setdefault(term, len(terms)))
        for place, repair in zip(places, plan.derivation.repairs, strict=True):
            repairs[place] = tuple((places[old], renumbered(x, numbers)) for old, x in repair)
        return places

    def _inside(self, term: Formula, layer: Layer) -> Formula:
        if layer.is_factor or layer.operand is None:
            return term
        operand = self.operands.index(layer.operand, 1)
        if not layer.is_mask:
            return call(layer.operation, term, operand)
        return call(
            "select", operand, *(term, number(0))[:: 1 if layer.operation == "where" else -1]
        )

    def _reduction(
        self, terms: tuple[Formula, ...], repairs: tuple[Repair, ...]
    ) -> tuple[TensorView, ...]:
        space, monoid = self.space, self.first.expr.monoid
        nodes = [*self.operands, *filter(None, [self.first.weight])]
        operands = tuple(space.spread(node, space.all_axes) for node in nodes)
        types, product = (
            tuple(x.dtype for x in operands),
            monoid if isinstance(monoid, Dot) else None,
        )
        rescaled = Rescaled(self.frame, self.dtype, types, self.carried, terms, repairs, product)
        return define(ReductionOp(operands, rescaled, tuple(sorted(space.reduced))))

    def _extremum(self, operation: str) -> Placed:
        """Of the key, on the key's own axes. The user's, if it is the same."""
        anchor, own = self.first.anchor, flat(self.key.layout)
        if self.key == anchor.source and anchor.label == operation:
            return anchor.extremum
        key = self.space.spread(self.key, own)
        axes = tuple(sorted(map(own.index, self.space.reduced)))
        if (name := (operation, self.key.tensor, key.shape, axes)) not in self.extrema:
            self.extrema[name] = reduce(operation, key, axes)
        return over(self.extrema[name], [axis for axis in own if axis not in self.space.reduced])

    def _result(self, node: Placed) -> TensorView:
        return self.space.spread(node, self.kept)

    def _wide(self, node: Placed) -> TensorView:
        return convert(self._result(node), self.dtype)

    def _finished(self, plan: _Plan, sums: Sequence[TensorView], pivot: TensorView) -> TensorView:
        chain = plan.chain
        values = [None, *(self._variable(node, pivot) for node in chain.variables)]
        factors = (evaluate(x, _OnTensors, values, self.dtype) for x in plan.derivation.factors)
        total = functools.reduce(
            lambda a, b: a + b, (apply("mul", *pair) for pair in zip(sums, factors, strict=True))
        )
        if _has_poles(chain.formula):
            witness = self._term_at(chain, self.frame.opposite)
            total = apply("select", apply("is_finite", witness), total, witness)
        for end in _ends_that_hide_nans(plan):
            witness = self._term_at(chain, end)
            total = apply("select", apply("eq", witness, witness), total, witness)
        is_scaled = True  # by what may be infinite, although a mask hides every term
        for depth, layer in enumerate(chain.layers):
            if layer.is_factor:
                total = apply(
                    layer.operation, total, *map(self._wide, filter(None, [layer.operand]))
                )
                is_scaled = is_scaled or bool(layer.operand and layer.operand.axes)
            elif layer.is_mask and is_scaled:
                total = apply("select", self._has_terms(chain.layers[depth:]), total, sums[0])
                is_scaled = False
        return apply("mul", total, _headroom(chain))

    def _variable(self, node: Placed, pivot: TensorView) -> TensorView:
        if not self.space.varies(node):
            return self._wide(node)
        operands = [
            pivot if self.space.varies(x) else self._wide(x) for x in self.space.operands(node)
        ]
        return apply(node.operation or "", *operands)

    def _term_at(self, chain: Chain, end: str) -> TensorView:
        """Compute the core by the user's own operations, for the "max" or "min" visible key."""
        if any(layer.is_mask for layer in chain.layers):
            shown, axes = self._shown(chain.layers)
            hidden = -math.inf if end == "max" else math.inf
            key = self._along(end, where(shown, self.space.spread(self.key, axes), hidden), axes)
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

    def _has_terms(self, layers: Sequence[Layer]) -> TensorView:
        """Whether the masks among `layers` let any term through. It runs beside the sums."""
        return self._along("or", *self._shown(layers))

    def _shown(self, layers: Sequence[Layer]) -> tuple[TensorView, list[int]]:
        """Return where all the masks among `layers` let a term through, and on which axes."""
        masks = [(x.operation, x.operand) for x in layers if x.is_mask and x.operand]
        axes = sorted(self.key.axes.union(*(mask.axes for _, mask in masks)))
        spread: list[Any] = [(how, self.space.spread(mask, axes)) for how, mask in masks]
        shown = (mask if how == "where" else ~mask for how, mask in spread)
        return functools.reduce(lambda a, b: a & b, shown), axes

    def _along(self, operation: str, x: TensorView, axes: list[int]) -> TensorView:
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
    may_be_mirrored = anchor.is_scaled or anchor.label != frame.extremum
    ends = [frame.extremum] if _carried(plan) else []
    return [*ends, frame.opposite] if may_be_mirrored or plan.derivation.basis[1:] else ends


def _headroom(chain: Chain) -> float:
    """What terms are divided by, exactly, so that no sum of finite weights overflows.

    Weights are often huge where keys are masked, as in `sum(softmax(x) * x)`, and no repair could
    fade an infinity. A product gets none: its terms must be those of its sibling, to share them.
    """
    is_weighted = any(layer.is_weight for layer in chain.layers)
    return 2.0 ** chain.space.terms.bit_length() if is_weighted and not chain.weight else 1.0


def _carried(plan: _Plan) -> dict[int, Placed]:
    """The variables that the terms need, such as a temperature."""
    needed = set().union(*map(variables_in, plan.derivation.basis)) - {0}
    return {k: plan.chain.variables[k - 1] for k in sorted(needed)}
