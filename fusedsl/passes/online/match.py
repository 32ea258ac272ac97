"""Online softmax, step one: finds sums that wait for an extremum, and takes their terms apart.

In  sum(where(mask, exp(x - max(x)) * w, 0) / total)  the parts are:

    anchor   x - max(x), where the terms meet the extremum. The key is x.
    core     exp(x - max(x)), as a formula in u, the key measured from the pivot
    layers   the weight w and the mask, which stay in the sum, and / total, which moves out
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, cast

from fusedsl.errors import Refusal
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.monoids import BinaryReduction
from fusedsl.ir.nodes import ReductionOp
from fusedsl.ir.online import Formula, call, number
from fusedsl.ir.tensor import TensorView, operands_of
from fusedsl.passes.spaces import Placed, Space
from fusedsl.support import limits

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
    """A sum, with its terms taken apart."""

    expr: ReductionOp
    space: Space
    anchor: Anchor
    key: Placed  # whose running extremum is the pivot
    weight: Placed | None  # the other operand of a matmul
    layers: tuple[Layer, ...]  # from the inside
    core: Placed
    formula: Formula  # of the core. Variable 0 is the key, measured from the pivot.
    # The other variables. One that varies stands for its value where the subject is the pivot.
    variables: tuple[Placed, ...]
    late: frozenset[int]  # the variables that wait for the extremum


def is_extremum(tensor: TensorView) -> bool:
    expr = tensor.definition
    kinds = (BinaryReduction("max", tensor.dtype), BinaryReduction("min", tensor.dtype))
    return isinstance(expr, ReductionOp) and expr.monoid in kinds and tensor.dtype in FLOATS


def find_anchor(space: Space, term: Placed, waiting: set[TensorView]) -> Anchor | None:
    """Find where `term` meets an extremum. `waiting` has all that is computed from any extremum."""

    def enters(node: Placed) -> bool:
        return node.tensor in waiting and space.varies(node)

    for node in filter(enters, _nearest(space.cone(term, enters))):
        if (split := _split_varying(space, node)) and split[1].tensor in waiting:
            subject, reference = split
            relation = _RELATIONS[node.operation or ""]
            for extremum in _nearest(space.cone(reference, lambda x: x.tensor in waiting)):
                if source := _source(space, extremum, subject, relation):
                    is_scaled = _is_multiple(space, subject, source)
                    return Anchor(subject, reference, relation, extremum, source, is_scaled)
    return None


def _nearest(cone: Iterator[Placed]) -> Iterator[Placed]:
    """Cut a search short, or each sum of a long chain would search all that came before it."""
    return islice(cone, limits.SEARCHED_OPERATIONS)


def _split_varying(space: Space, node: Placed) -> tuple[Placed, Placed] | None:
    """Return the operand that varies and the one that does not, if `node` is a shift or a scale."""
    if node.operation not in _RELATIONS:
        return None
    a, b = space.operands(node)
    if space.varies(a) and not space.varies(b):
        return a, b
    return (b, a) if space.varies(b) and not space.varies(a) and node.operation != "div" else None


def _source(space: Space, extremum: Placed, subject: Placed, relation: str) -> Placed | None:
    """Return the operand of `extremum`, if it is made from `subject`, or `subject` from it."""
    expr = extremum.tensor.definition
    if not isinstance(expr, ReductionOp) or not is_extremum(extremum.tensor):
        return None
    source = space.operand_of(expr, extremum.layout)
    if source is None or subject in space.operands(source):
        return source
    origins = _shift_and_scale_sources(space, subject) if relation == "sub" else [subject]
    return source if source in origins else None


def _shift_and_scale_sources(space: Space, node: Placed) -> Iterator[Placed]:
    """Yield `node`, and all that it is a multiple or a shift of."""
    while True:
        yield node
        if split := _split_varying(space, node):
            node = split[0]
        elif node.operation == "neg" or _is_rounding(node):
            (node,) = space.operands(node)
        else:
            return


def _is_multiple(space: Space, subject: Placed, source: Placed) -> bool:
    """Tell whether `subject` is made from `source` by more than roundings and additions."""
    steps = list(_shift_and_scale_sources(space, subject))
    before = steps[: steps.index(source)] if source in steps else []
    return any(step.operation not in ("add", "convert") for step in before)


def _is_rounding(node: Placed) -> bool:
    sources = operands_of(node.tensor, "convert")
    return node.tensor.dtype in FLOATS and any(x.dtype in FLOATS for x in sources)


def take_apart(
    expr: ReductionOp, space: Space, anchor: Anchor, side: int, late: set[TensorView]
) -> Chain | Refusal:
    """Split the operand `side` of a sum into core and layers. `late` waits for the extremum."""
    operands = [space.place(x, space.layout) for x in expr.inputs]
    core, layers = operands.pop(side), list[Layer]()
    if any(x.tensor in late for x in operands):
        return Refusal("both of its factors wait for the extremum")
    while step := _peel_layer(space, core, late):
        core = step[0]
        layers[:0] = step[1:]
    if sum(layer.is_weight for layer in layers) > 1:
        return Refusal("the product of its weights could overflow where its terms do not")
    key = _choose_key(space, anchor, layers)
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


def _peel_layer(
    space: Space, node: Placed, late: set[TensorView]
) -> tuple[Placed, *tuple[Layer, ...]] | None:
    """Return what is inside the outermost operation, and its layer unless it only rounds."""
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
            is_plain = 0 < abs(others[0].value or 0) < math.inf
            return core, Layer(node.operation, others[0], is_plain or others[0].tensor in late)
        case "select" if operands[0].tensor not in late and others[1].value == 0:
            return core, Layer("where" if operands[1] == core else "unless", operands[0])
    return None


def _choose_key(space: Space, anchor: Anchor, layers: list[Layer]) -> Placed | Refusal:
    """Choose the key. A pivot far beyond the user's extremum would make terms underflow."""
    subject, source = anchor.subject, anchor.source
    if anchor.relation == "div":
        is_magnitude = source.operation == "abs" and anchor.extremum.label == "max"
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


def _mask_of(space: Space, node: Placed) -> Layer | None:
    """Return the mask of `node`, if it selects between a value and a constant fill."""
    if node.operation != "select":
        return None
    condition, yes, no = space.operands(node)
    if no.value is not None:
        return Layer("where", condition)
    return None if yes.value is None else Layer("unless", condition)


class _Writer:
    """Writes the core of a term as a formula, and numbers its variables."""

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
        if (value := node.value) is not None:
            return number(value)
        if not self.space.varies(node):
            return self._variable(node)
        if node.tensor not in self.late:
            return Refusal("it would become a difference of sums, which could cancel")
        split = _split_varying(self.space, node)
        if split and split[0] == self.anchor.subject:
            return self._write_anchor(node)
        if _is_rounding(node):
            return self.write(self.space.operands(node)[0])
        if node.operation is None or node.tensor.dtype not in FLOATS:
            return Refusal(f"the extremum does not factor out of {node.label}")
        operands = list(map(self.write, self.space.operands(node)))
        refusals = [x for x in operands if isinstance(x, Refusal)]
        return refusals[0] if refusals else call(node.operation, *cast(list[Formula], operands))

    def _variable(self, node: Placed) -> int:
        return self.numbers.setdefault(node, len(self.numbers) + 1)

    def _write_anchor(self, node: Placed) -> Formula | Refusal:
        """Write the anchor: `z - h` is `(pivot - h) + u`, and `z / h` is `(pivot / h) * u`."""
        if _RELATIONS[node.operation or ""] != self.anchor.relation:
            return Refusal("its terms are both shifted and scaled by the extremum")
        if self.anchor.relation == "div":
            return call("mul", self._variable(node), 0 if self.is_signed else call("abs", 0))
        falls = node.operation == "sub" and self.space.operands(node)[1] == self.anchor.subject
        return call("sub" if falls else "add", self._variable(node), 0)
