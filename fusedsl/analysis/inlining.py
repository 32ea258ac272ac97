"""Inlines producers into their consumer.

The consumer's access is composed with each producer's, through every view, until it reaches a
materialized tensor: one that is an input, or has a loop nest of its own.

    a = exp(x);  b = a.T;  y = b[1:] + 1     ->     y[i, j] = exp(x[j, i + 1]) + 1
"""

from collections.abc import Container, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from fusedsl.analysis.affine import as_affine, as_guard, guard_of
from fusedsl.analysis.body import Body, Choose, Compute, Constant, Coordinate, Node, Read
from fusedsl.ir import dtypes
from fusedsl.ir.dtypes import DType
from fusedsl.ir.folding import fold_constants
from fusedsl.ir.fusion import Expr, Fusion, postorder
from fusedsl.ir.index import ALWAYS, NEVER, Coordinates, DynamicIndex, Index, Predicate, Var
from fusedsl.ir.nodes import (
    ElementwiseOp,
    FullOp,
    IotaOp,
    Literal,
    OverwriteOp,
    ReductionOp,
    ViewOp,
)
from fusedsl.ir.tensor import TensorView
from fusedsl.ir.views import Operands, Piece
from fusedsl.support import limits


class TangledIndexError(limits.LimitError):
    """An index grew past a limit, which it would not if `tensor` were materialized."""

    def __init__(self, tensor: TensorView, cause: str) -> None:
        super().__init__(f"{tensor.name} is needed at an index that {cause}")
        self.tensor = tensor


def inline_producers(
    tensor: TensorView, materialized: Container[TensorView], most: int | None = None
) -> Body:
    """Return the body of `tensor`, which reads what is `materialized` and recomputes all else.

    Raises LimitError if that takes more than `most` operations, or than any kernel may have.
    """
    expr, inliner = tensor.definition, Inliner(materialized, most or limits.HAND_KERNEL_OPERATIONS)
    shape = [axis.size for axis in tensor.domain.logical]
    variables = tuple(Var(f"{tensor.name}_{axis}", n) for axis, n in enumerate(shape))
    at = element = tuple(map(Index.of, variables))
    reduced: tuple[int, ...] = ()
    if isinstance(expr, ReductionOp):
        reduced, results = expr.axes, tuple(inliner.element(x, at) for x in expr.inputs)
        element = tuple(i for axis, i in enumerate(at) if axis not in reduced)
    elif isinstance(expr, OverwriteOp):
        corner = expr.view.corner(at, shape, inliner.operands_of(expr))
        element = tuple(i + start for i, start in zip(at, corner, strict=True))
        results = (inliner.element(expr.inputs[1], at),)
    else:
        results = (inliner.element(tensor, at, inline=True),)
    starts = [leaf.source for index in element for leaf in index.data]
    live = set(postorder([*results, *starts], lambda node: list(node.sources())))
    nodes = tuple(node for node in inliner.nodes.values() if node in live)
    return Body(tensor, variables, reduced, nodes, results, element, frozenset(inliner.inlined))


def materialized_with(fusion: Fusion, nests: Iterable[TensorView]) -> set[TensorView]:
    """Return the inputs of `fusion`, and all results of the operations that define `nests`."""
    exprs = (tensor.definition for tensor in nests if tensor.definition is not None)
    return {*fusion.inputs, *(tensor for expr in exprs for tensor in expr.outputs)}


def own_length(expr: Expr, pieces: int) -> int:
    """Return how many operations inlining `expr` counts as, if it has so many `pieces`."""
    return 1 + limits.GUARD_OPERATIONS * (pieces - 1) if isinstance(expr, ViewOp) else 1


class _Element(NamedTuple):
    tensor: TensorView
    at: Coordinates


def _elements_at(expr: Expr, pieces: Sequence[Piece]) -> list[_Element]:
    return [_Element(expr.inputs[piece.operand], piece.coordinates) for piece in pieces]


class Inliner:
    def __init__(self, materialized: Container[TensorView], most: int) -> None:
        self.materialized, self.most = materialized, most
        self._length = 0  # in operations, so far
        self._lookups = 0  # that are under way
        self.nodes: dict[tuple[Any, ...], Node] = {}  # by content, sources first
        self._elements: dict[_Element, Node] = {}
        self.inlined: set[TensorView] = set()
        self._data: dict[Node, DynamicIndex] = {}

    def element(self, tensor: TensorView, at: Coordinates, inline: bool = False) -> Node:
        """Return the node for one element. It does not recurse: a chain may be thousands long."""
        wanted = _Element(tensor, at)
        stack: list[tuple[_Element, list[Piece] | None]] = [(wanted, None)]
        while stack:
            element, pieces = stack.pop()
            if element in self._elements:
                continue
            if element.tensor in self.materialized and not (inline and element is wanted):
                self._elements[element] = self._read(*element)
                continue
            expr = element.tensor.definition
            assert expr is not None
            if pieces is None:
                self.inlined.add(element.tensor)
                pieces = self._pieces(expr, element.at)
                self._count(expr, len(pieces))
                stack.append((element, pieces))
                stack += [(x, None) for x in reversed(_elements_at(expr, pieces))]
            else:
                self._elements[element] = self._assemble(expr, element.at, pieces)
        return self._elements[wanted]

    def _count(self, expr: Expr, pieces: int) -> None:
        self._length += own_length(expr, pieces)
        if self._length > self.most:
            raise limits.LimitError(f"a loop nest is past the limit of {self.most:,} operations")

    def operands_of(self, expr: Expr) -> Operands:
        return Operands([tensor.sizes for tensor in expr.inputs], partial(self._lookup, expr))

    def _lookup(self, expr: Expr, operand: int, at: Coordinates, extent: int) -> Index:
        """Return an element of an operand of `expr` as an index, clamped into `range(extent)`."""
        tensor = expr.inputs[operand]
        if self._lookups >= limits.NESTED_LOOKUPS and tensor not in self.materialized:
            cause = f"is looked up in data more often than the limit of {limits.NESTED_LOOKUPS}"
            raise TangledIndexError(tensor, cause)
        self._lookups += 1
        node = self.element(tensor, at)
        self._lookups -= 1
        return self._as_index(node, extent)

    def _read(self, tensor: TensorView, at: Coordinates) -> Node:
        at = tuple(i if n != 1 else Index() for i, n in zip(at, tensor.sizes, strict=True))
        return self._node(Read, tensor.dtype, tensor, at)

    def _pieces(self, expr: Expr, at: Coordinates) -> list[Piece]:
        """Return the elements of its operands that one element of `expr` is made of."""
        if not isinstance(expr, ViewOp):
            return [Piece(operand, at) for operand in range(len(expr.inputs))]
        # Checked before the view adds to it: a reshape can double its terms and their size.
        if any(index.is_tangled for index in at):
            past = f"{limits.INDEX_TERMS} terms or {limits.INDEX_BITS} bits"
            raise TangledIndexError(expr.output, f"is past the limit of {past}")
        *guarded, last = expr.view.pieces(at, self.operands_of(expr))
        possible: list[Piece] = []
        for piece in guarded:
            if piece.guard == ALWAYS:
                return [*possible, piece]
            if piece.guard != NEVER:
                possible.append(piece)
        return [*possible, last]

    def _assemble(self, expr: Expr, at: Coordinates, pieces: list[Piece]) -> Node:
        operands = [self._elements[x] for x in _elements_at(expr, pieces)]
        match expr:
            case FullOp(literal=literal):
                return self._node(Constant, literal.dtype, literal)
            case IotaOp(axis=axis, dtype=dtype):
                return self._coordinate(at[axis], dtype)
            case ElementwiseOp(operation=operation, dtype=dtype):
                return self._compute(operation, operands, dtype)
        chosen = operands[-1]
        for piece, operand in zip(pieces[-2::-1], operands[-2::-1], strict=True):
            chosen = self._choose(piece.guard, operand, chosen)
        return chosen

    def _choose(self, guard: Predicate, inside: Node, outside: Node) -> Node:
        if inside is outside or guard in (ALWAYS, NEVER):
            return outside if guard == NEVER else inside
        return self._node(Choose, inside.dtype, guard, inside, outside)

    def _coordinate(self, index: Index, dtype: DType) -> Node:
        if not index.terms:
            return self._constant(index.constant, dtype)
        return self._node(Coordinate, dtype, index)

    def _as_index(self, node: Node, extent: int) -> Index:
        if isinstance(node, Constant):
            return Index.of(min(max(node.literal.value, 0), extent - 1))
        if extent == 1:
            return Index()
        index = as_affine("convert", [node], node.dtype)
        if index is not None and Predicate.within(index, extent) == ALWAYS:
            return index
        ends = {"max": 0, "min": min(extent - 1, cast(int, dtypes.highest(node.dtype)))}
        for operation, limit in ends.items():
            node = self._compute(operation, [node, self._constant(limit, node.dtype)], node.dtype)
        data = DynamicIndex(f"d{len(self._data)}", ends["min"] + 1, node)
        return Index.of(self._data.setdefault(node, data))

    def _constant(self, value: int, dtype: DType) -> Node:
        return self._node(Constant, dtype, Literal.of(value, dtype))

    def _compute(self, operation: str, operands: Sequence[Node], dtype: DType) -> Node:
        literals = [x.literal if isinstance(x, Constant) else None for x in operands]
        constant = partial(self._node, Constant, dtype)
        if (folded := fold_constants(operation, operands, literals, dtype, constant)) is not None:
            return folded
        if (index := as_affine(operation, operands, dtype)) is not None:
            return self._coordinate(index, dtype)
        if (guard := as_guard(operation, operands)) is not None:
            return self._choose(guard, self._constant(1, dtype), self._constant(0, dtype))
        if operation == "select" and (guard := guard_of(operands[0])) is not None:
            return self._choose(guard, *operands[1:])
        if (chosen := self._under_guard(operation, operands, dtype)) is not None:
            return chosen
        return self._node(Compute, dtype, operation, tuple(operands))

    def _under_guard(self, operation: str, operands: Sequence[Node], dtype: DType) -> Node | None:
        """Keep a mask a guard through arithmetic with constants, such as a cast and a test."""
        match [x for x in operands if not isinstance(x, Constant)]:
            case [Choose(inside=Constant() as inside, outside=Constant() as outside) as choice]:
                yes, no = (
                    self._compute(operation, [side if x is choice else x for x in operands], dtype)
                    for side in (inside, outside)
                )
                if isinstance(yes, Constant) and isinstance(no, Constant):
                    return self._choose(choice.guard, yes, no)
        return None

    def _node(self, kind: type[Node], *content: Any) -> Node:
        key = (kind, *content)
        if key not in self.nodes:
            self.nodes[key] = kind(*content)
        return self.nodes[key]
