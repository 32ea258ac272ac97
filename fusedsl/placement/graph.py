"""An imported Fusion, with its expressions grouped by the equations that they come from.

An equation goes to one side whole, so XLA gets the very equations that `jax.jit` would give it,
and no value is computed by both sides, which round differently.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import networkx as nx
from jax.extend.core import JaxprEqn, Var

from fusedsl.frontend.equations import LAPACK_CALLS, SLICES, elements, extents, is_fusible
from fusedsl.frontend.importer import ImportedJaxpr
from fusedsl.frontend.matmul import Matrices
from fusedsl.ir.fusion import Expr
from fusedsl.ir.nodes import ElementwiseOp, OpaqueOp, ReductionOp, XlaOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.machine.cost import CHEAP_OPERATIONS
from fusedsl_primitives import Loop, bytes_of, type_key, variables


class Kind(Enum):
    """How XLA runs an equation."""

    FUSIBLE = auto()  # element by element, inside the loops of its readers
    REDUCTION = auto()
    MATMUL = auto()  # or a convolution, by a library
    UPDATE = auto()  # of part of an array, in place
    CALL = auto()  # by itself, from memory to memory


@dataclass(eq=False)
class Node:
    """One equation, and what it was imported as."""

    position: int
    eqn: JaxprEqn
    exprs: list[Expr]
    is_never_stored: bool = False  # its result, if the matmuls around it are in kernels

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @cached_property
    def operands(self) -> list[Var]:
        return list(dict.fromkeys(variables(self.eqn.invars)))

    @cached_property
    def size(self) -> int:
        return max((elements(var.aval) for var in self.eqn.outvars), default=0)

    @cached_property
    def is_refused(self) -> bool:
        return any(isinstance(expr, XlaOp) for expr in self.exprs)

    @cached_property
    def has_kernel(self) -> bool:
        """Whether a kernel could run it. Glue by another name only retypes a key or a constant."""
        is_opaque = any(isinstance(x, OpaqueOp) and x.label == self.name for x in self.exprs)
        return not is_opaque and not self.is_refused

    @cached_property
    def is_cheap(self) -> bool:
        """Whether XLA would repeat it in each loop that reads it."""
        costs = (OPERATIONS[x.operation].cost for x in self.exprs if isinstance(x, ElementwiseOp))
        return self.kind is Kind.FUSIBLE and max(costs, default=0) <= CHEAP_OPERATIONS

    @cached_property
    def kind(self) -> Kind:
        if self.name in ("dot_general", "conv_general_dilated"):
            return Kind.FUSIBLE if self.matrices and self.matrices.k == 1 else Kind.MATMUL
        if self.name.startswith(("dynamic_update_slice", "scatter")):
            return Kind.UPDATE
        if self.name in LAPACK_CALLS:
            return Kind.CALL
        if any(isinstance(x, ReductionOp) and x.inputs[0].size > x.output.size for x in self.exprs):
            return Kind.REDUCTION
        return Kind.FUSIBLE if self.has_kernel or is_fusible(self.eqn) else Kind.CALL

    @cached_property
    def matrices(self) -> Matrices | None:
        if self.name != "dot_general":
            return None
        left, right = (extents(atom.aval) for atom in self.eqn.invars)
        return Matrices.of(left, right, self.eqn.params["dimension_numbers"])

    @property
    def update(self) -> Any:
        """The new elements, of an update."""
        return self.eqn.invars[1 if self.name == "dynamic_update_slice" else 2]


class Graph:
    """The flow of values between the nodes, and the nodes that kernels have so far."""

    def __init__(self, imported: ImportedJaxpr, loop: Loop | None) -> None:
        jaxpr, self.loop = imported.jaxpr, loop
        self.is_unsplit = imported.opens_calls  # a forward pass, whose residuals are being chosen
        self.nodes = [Node(n, eqn, imported.exprs[n]) for n, eqn in enumerate(jaxpr.eqns)]
        self.producer = {var: node for node in self.nodes for var in node.eqn.outvars}
        self.readers: dict[Var, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for var in node.operands:
                self.readers[var].append(node)
        self.results = set(variables(jaxpr.outvars))
        self.in_kernels = {node for node in self.nodes if node.has_kernel}
        pairs = imported.fusion.aliases.items()  # results, each with the operand that it replaces
        results = ((jaxpr.outvars[new], jaxpr.invars[old]) for new, old in pairs)
        self.replaces = {new: old for new, old in results if isinstance(new, Var)}
        # A scan slices some operands of its body from larger arrays, and stacks some results.
        self.sliced = _with_types(reversed(jaxpr.invars), loop.sliced if loop else ())
        self.stacked = _with_types(variables(jaxpr.outvars[::-1]), loop.stacked if loop else ())

    def is_result(self, var: Var) -> bool:
        """Tell whether `var` leaves the fusion. In a forward pass, what has no reader is saved."""
        return var in self.results or not self.readers[var]

    def successors(self, node: Node) -> list[Node]:
        return [reader for var in node.eqn.outvars for reader in self.readers[var]]

    def border(self, nodes: Sequence[Node]) -> list[Var]:
        """List the values that enter or leave `nodes`."""
        inside, made = set(nodes), dict.fromkeys(x for node in nodes for x in node.eqn.outvars)
        entering = dict.fromkeys(x for node in nodes for x in node.operands if x not in made)
        leaving = (x for x in made if self.is_result(x) or not inside.issuperset(self.readers[x]))
        return [*entering, *leaving]

    def bytes_read(self, nodes: Sequence[Node], stored: Iterable[Var]) -> int:
        """Count what `nodes` read of the `stored` values that others make. A slice reads a part."""
        read = Counter[Var]()
        wanted = set(stored).difference(var for node in nodes for var in node.eqn.outvars)
        for node in nodes:
            for var in wanted.intersection(node.operands):
                is_sliced = node.name in SLICES and var is node.eqn.invars[0]
                read[var] += bytes_of((node.eqn.outvars[0] if is_sliced else var).aval)
        return sum(min(count, bytes_of(var.aval)) for var, count in read.items())

    def regions(self, nodes: Iterable[Node]) -> Iterator[list[Node]]:
        """Yield the connected parts of `nodes`, each in order."""
        flow: nx.Graph = nx.empty_graph(inside := sorted(nodes, key=lambda node: node.position))
        edges = ((self.producer.get(var), node) for node in inside for var in node.operands)
        flow.add_edges_from([edge for edge in edges if edge[0] in flow])
        for region in nx.connected_components(flow):
            yield sorted(region, key=lambda node: node.position)


def _with_types(candidates: Iterable[Var], types: Iterable[object]) -> set[Var]:
    """Pick one variable for each of `types`. Which of two alike it is makes no odds to a price."""
    wanted, found = Counter(types), set()
    for var in candidates:
        if wanted[key := type_key(var.aval)] > 0:
            wanted[key] -= 1
            found.add(var)
    return found
