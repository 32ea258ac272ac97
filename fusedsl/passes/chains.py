"""Finds sums whose terms wait for an extremum over the same axes, and takes their terms apart."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from fusedsl import limits
from fusedsl.errors import Refusal
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.formulas import Formula, call, number
from fusedsl.ir.monoids import Plain
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.tensor import TensorView
from fusedsl.passes.simplify import literal_of
from fusedsl.passes.spaces import Placed, Space

_RELATIONS = {"add": "sub", "sub": "sub", "mul": "div", "div": "div"}
_LONGEST_CORE = 48  # nodes of its formula, beyond which sympy could take long


class Anchor(NamedTuple):
    """Where the terms meet the extremum, as in `subject - reference` or `subject / reference`."""

    subject: Placed
    reference: Placed
    relation: str
    extremum: Placed
    source: Placed  # what it is the extremum of
    is_scaled: bool  # whether `subject` is a multiple of `source`, which may be a negative one

    @property
    def label(self) -> str | None:
        """The kind of the extremum, "max" or "min"."""
        return _label(self.extremum)


class Layer(NamedTuple):
    """An operation around the core of a term, in which the core stays linear."""

    operation: str  # "neg", "mul", "div", or "where" and "unless" for masks that leave zeros
    operand: Placed | None = None
    is_factor: bool = False  # whether it moves out of the sum

    @property
    def is_mask(self) -> bool:
        return self.operation in ("where", "unless")

    @property
    def is_weight(self) -> bool:
        return not (self.is_factor or self.is_mask)


@dataclass(frozen=True)
class Chain:
    expr: ReductionOp
    space: Space
    anchor: Anchor
    key: Placed  # whose running extremum is the pivot
    weight: Placed | None  # the other factor of a product
    layers: tuple[Layer, ...]  # from the inside
    core: Placed
    formula: Formula  # of the core. Variable 0 is the key, measured from the pivot.
    # The other variables. One that varies stands for its value where the subject is the pivot.
    variables: tuple[Placed, ...]
    late: frozenset[int]  # the variables that wait for the extremum


def is_extremum(tensor: TensorView) -> bool:
    expr = tensor.definition
    kinds = (Plain("max", tensor.dtype), Plain("min", tensor.dtype))
    return isinstance(expr, ReductionOp) and expr.monoid in kinds and tensor.dtype in FLOATS


def find_anchor(space: Space, term: Placed, waiting: set[TensorView]) -> Anchor | None:
    """`waiting` has all that is computed from any extremum."""

    def enters(node: Placed) -> bool:
        return node.tensor in waiting and space.varies(node)

    for node in filter(enters, _nearest(space.cone(term, enters))):
        if (split := _split(space, node)) and split[1].tensor in waiting:
            subject, reference = split
            relation = _RELATIONS[node.operation or ""]
            for extremum in _nearest(space.cone(reference, lambda x: x.tensor in waiting)):
                if source := _source(space, extremum, subject, relation):
                    is_scaled = _is_multiple(space, subject, source)
                    return Anchor(subject, reference, relation, extremum, source, is_scaled)
    return None


def _nearest(cone: Iterator[Placed]) -> Iterator[Placed]:
    """Or each sum of a long chain would search all that came before it."""
    return islice(cone, limits.SEARCHED_OPERATIONS)


def _split(space: Space, node: Placed) -> tuple[Placed, Placed] | None:
    """The operand that varies and the one that does not, if `node` shifts or scales the first."""
    if node.operation not in _RELATIONS:
        return None
    a, b = space.operands(node)
    if space.varies(a) and not space.varies(b):
        return a, b
    return (b, a) if space.varies(b) and not space.varies(a) and node.operation != "div" else None


def _source(space: Space, extremum: Placed, subject: Placed, relation: str) -> Placed | None:
    """The operand of `extremum`, if it is made from `subject` or `subject` from it, row by row."""
    expr = extremum.tensor.definition
    if not isinstance(expr, ReductionOp) or not is_extremum(extremum.tensor):
        return None
    source = space.operand_of(expr, extremum.layout)
    if source is None or subject in space.operands(source):
        return source
    return (
        source
        if source in (_unscaled(space, subject) if relation == "sub" else [subject])
        else None
    )


def _unscaled(space: Space, node: Placed) -> Iterator[Placed]:
    """`node`, and what it is a multiple or a shift of."""
    while True:
        yield node
        if split := _split(space, node):
            node = split[0]
        elif node.operation == "neg" or _is_rounding(node):
            (node,) = space.operands(node)
        else:
            return


def _is_multiple(space: Space, subject: Placed, source: Placed) -> bool:
    """Whether `subject` is made from `source` by more than roundings and additions."""
    steps = list(_unscaled(space, subject))
    before = steps[: steps.index(source)] if source in steps else []
    return any(step.operation not in ("add", "convert") for step in before)


def _is_rounding(node: Placed) -> bool:
    expr = node.tensor.definition
    if expr is None or node.operation != "convert":
        return False
    return node.tensor.dtype in FLOATS and expr.inputs[0].dtype in FLOATS


def _value_of(node: Placed) -> float | None:
    literal = literal_of(node.tensor)
    return None if literal is None else literal.value


def take_apart(
    expr: ReductionOp, space: Space, anchor: Anchor, side: int, late: set[TensorView]
) -> Chain | Refusal:
    """The operand `side` of `expr` has `anchor`. `late` is all that waits for its extremum."""
    operands = [space.place(x, space.layout) for x in expr.inputs]
    core, layers = operands.pop(side), list[Layer]()
    if any(x.tensor in late for x in operands):
        return Refusal("both of its factors wait for the extremum")
    while step := _peeled(space, core, late):
        core = step[0]
        layers[:0] = step[1:]
    if sum(layer.is_weight for layer in layers) > 1:
        return Refusal("the product of its weights could overflow where its terms do not")
    key = _key(space, anchor, layers)
    if isinstance(key, Refusal):
        return key
    writer = _Writer(space, anchor, late, is_signed=key != anchor.subject)
    formula = writer.write(core)
    if isinstance(formula, Refusal):
        return formula
    variables = tuple(writer.numbers)
    waits = frozenset(k for node, k in writer.numbers.items() if node.tensor in late)
    weight = operands[0] if operands else None
    return Chain(expr, space, anchor, key, weight, tuple(layers), core, formula, variables, waits)


def _peeled(
    space: Space, node: Placed, late: set[TensorView]
) -> tuple[Placed, *tuple[Layer, ...]] | None:
    """What is inside the outermost operation, and the layer that this is unless it only rounds."""
    operands = space.operands(node)
    inner = [x for x in operands if x.tensor in late and space.varies(x)]
    if len(inner) != 1:
        return None
    (core,) = inner
    others = [x for x in operands if x != core]
    match node.operation:
        case "convert" if _is_rounding(node):
            return (core,)
        case "neg":
            return core, Layer("neg", is_factor=True)
        case "mul" | "div" if node.operation == "mul" or operands[0] == core:
            is_plain = 0 < abs(_value_of(others[0]) or 0) < math.inf
            return core, Layer(node.operation, others[0], is_plain or others[0].tensor in late)
        case "select" if operands[0].tensor not in late and _value_of(others[1]) == 0:
            return core, Layer("where" if operands[1] == core else "unless", operands[0])
    return None


def _key(space: Space, anchor: Anchor, layers: list[Layer]) -> Placed | Refusal:
    """A pivot far beyond the user's extremum would let terms underflow that count."""
    subject, source = anchor.subject, anchor.source
    if anchor.relation == "div":
        is_magnitude = source.operation == "abs" and anchor.label == "max"
        return source if is_magnitude else Refusal("it is not scaled by the largest magnitude")
    masks = [layer for layer in layers if layer.is_mask]
    if subject not in space.operands(source):
        key = subject
    elif _mask_of(space, source) in masks:
        key = source  # which equals the subject wherever a term counts
    else:
        return Refusal("the extremum is not that of its terms")
    # A guard such as `where(isfinite(m), m, 0)` would get past a hidden NaN, and a pivot does not.
    is_guarded = any(x.operation == "select" for x in space.cone(anchor.reference, lambda _: True))
    if is_guarded and layers and layers[0].is_mask and layers[0] != _mask_of(space, key):
        return Refusal("its mask hides elements that the extremum sees")
    return key


def _label(node: Placed) -> str | None:
    return node.tensor.definition.label if node.tensor.definition else None


def _mask_of(space: Space, node: Placed) -> Layer | None:
    """If `node` fills with a constant what a mask hides."""
    if node.operation != "select":
        return None
    condition, yes, no = space.operands(node)
    if _value_of(no) is not None:
        return Layer("where", condition)
    return None if _value_of(yes) is None else Layer("unless", condition)


class _Writer:
    def __init__(
        self, space: Space, anchor: Anchor, late: set[TensorView], is_signed: bool
    ) -> None:
        self.space, self.anchor, self.late, self.is_signed = space, anchor, late, is_signed
        self.numbers: dict[Placed, int] = {}
        self._length = 0

    def write(self, node: Placed) -> Formula | Refusal:
        self._length += 1
        if self._length > _LONGEST_CORE:
            return Refusal("its terms are too long a formula")
        if (value := _value_of(node)) is not None:
            return number(value)
        if not self.space.varies(node):
            return self._variable(node)
        if node.tensor not in self.late:
            return Refusal("it would become a difference of sums, which could cancel")
        split = _split(self.space, node)
        if split and split[0] == self.anchor.subject:
            return self._measured(node)
        if _is_rounding(node):
            return self.write(self.space.operands(node)[0])
        if node.operation is None or node.tensor.dtype not in FLOATS:
            return Refusal(f"the extremum does not factor out of {_label(node)}")
        operands = []
        for operand in map(self.write, self.space.operands(node)):
            if isinstance(operand, Refusal):
                return operand
            operands.append(operand)
        return call(node.operation, *operands)

    def _variable(self, node: Placed) -> int:
        return self.numbers.setdefault(node, len(self.numbers) + 1)

    def _measured(self, node: Placed) -> Formula | Refusal:
        """`z - h` is `(pivot - h) + u`, and `z / h` is `(pivot / h) * u`."""
        if _RELATIONS[node.operation or ""] != self.anchor.relation:
            return Refusal("its terms are both shifted and scaled by the extremum")
        if self.anchor.relation == "div":
            return call("mul", self._variable(node), 0 if self.is_signed else call("abs", 0))
        falls = node.operation == "sub" and self.space.operands(node)[1] == self.anchor.subject
        return call("sub" if falls else "add", self._variable(node), 0)
