"""Which equations are better left to XLA, although kernels could run them.

The choice is made on the jaxpr, so XLA gets the very equations that `jax.jit` would give it. Each
equation goes to one side only: no value is computed by both, which round differently.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import networkx as nx
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from fusedsl.errors import Refusal
from fusedsl.frontend.importer import has_rule, is_accepted
from fusedsl.ir.operations import OPERATIONS
from fusedsl.segment.equations import (
    MOVES,
    SAME_BYTES,
    SLICES,
    VIEWS,
    elements,
    has_rules,
    is_arithmetic,
    matrices,
    within,
)
from fusedsl.segment.tiled import in_tiles
from fusedsl_primitives import dependents, is_repeated, is_strict, variables

# XLA merges small operations into one function, and a whole loop of them too. A kernel is a call.
SMALL = 8192  # elements
CHEAP = 3  # instructions an element, up to which XLA's code keeps pace with memory
CHEAP_ONCE = 10  # the same for a single result, since XLA will not repeat a division for another
WINDOW_SHARE = 1 / 4  # of an array, up to which an update is of a window

_BY_CHOICE = "nothing is lost; strict=True makes a kernel anyway"
TOO_SMALL = Refusal("its arrays are too small to pay for a kernel", _BY_CHOICE)
IN_PLACE = Refusal("XLA updates a window of this array in place", _BY_CHOICE)
FOLDED = Refusal("XLA folds it into the operation next to it", _BY_CHOICE)
LIBRARY = Refusal("XLA's libraries multiply matrices as fast", _BY_CHOICE)
ONE_LOOP = Refusal("XLA already runs this in one pass over memory", _BY_CHOICE)

CHEAP_WITHOUT_ROW = frozenset(
    {"add_any", "clamp", "convert_element_type", "integer_pow", "select_n", "square"}
)
_CONTRACTIONS = frozenset({"conv_general_dilated", "dot_general"})


def left_to_xla(jaxpr: Jaxpr) -> dict[int, Refusal]:
    """The reason for each such equation, by its position."""
    graph = _Graph(jaxpr)
    graph.pinned |= in_tiles(jaxpr, graph.fused)
    graph.leave(graph.for_libraries(), LIBRARY)
    graph.leave(graph.around_updates(), IN_PLACE)
    graph.leave(graph.sums_with_scatters(), FOLDED)
    graph.leave(graph.far_from_large(), TOO_SMALL)
    graph.leave_views_for_xla()
    for region in list(nx.weakly_connected_components(graph.flow.subgraph(graph.fused).copy())):
        if (reason := graph.no_gain_from(region)) is not None:
            graph.leave(region, reason)
    return graph.reasons


class _Graph:
    """Equations by position, and the flow of values between them."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.eqns = jaxpr.eqns
        self.results = set(variables(jaxpr.outvars))
        self.producer = {var: n for n, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.readers: dict[Var, list[int]] = defaultdict(list)
        self.flow: nx.DiGraph = nx.DiGraph()
        self.flow.add_nodes_from(range(len(self.eqns)))
        for place, eqn in enumerate(self.eqns):
            for var in variables(eqn.invars):
                self.readers[var].append(place)
                if var in self.producer:
                    self.flow.add_edge(self.producer[var], place)
        from_data = dependents(jaxpr, [True] * len(jaxpr.invars))
        self.spreads = {n for n in self.flow if self._spreads_over_rows(n, from_data)}
        self.fused = {n for n, eqn in enumerate(self.eqns) if _has_kernel(eqn, from_data)}
        self.fused |= self.spreads
        # A view moves bits unchanged, so it may run on either side.
        self.pinned = {
            n for n in self.fused if is_repeated(self.eqns[n]) and self._name(n) not in VIEWS
        }
        self.pinned |= {n for n in self.fused if is_strict(self.eqns[n])}
        self.reasons: dict[int, Refusal] = {}

    def leave(self, places: Iterable[int], reason: Refusal) -> None:
        for place in self.fused.intersection(places) - self.pinned:
            self.fused.remove(place)
            self.reasons[place] = reason

    def for_libraries(self) -> list[int]:
        """All products, but those of a vector and a matrix that then need never be stored."""
        dots = {n for n in self.fused if self._name(n) == "dot_general"}

        def spares_matrix(place: int) -> bool:
            eqn, sizes = self.eqns[place], matrices(self.eqns[place])
            matrix = max(eqn.invars, key=lambda atom: elements(atom.aval))
            if sizes.reuses_both or sizes.terms == 1 or not isinstance(matrix, Var):
                return False
            if self._is_in_memory(matrix) or dots.intersection(self.readers[matrix]) != {place}:
                return False
            return elements(matrix.aval) >= SMALL and is_arithmetic(
                self.eqns[self.producer[matrix]]
            )

        return [n for n in dots if not spares_matrix(n)]

    def around_updates(self) -> list[int]:
        """Updates of a window, and the slices of the same array.

        A kernel that still read the old array after the update would make XLA copy all of it.
        """
        updates: list[int] = []
        rewritten: set[Var] = set()  # a kernel writes all of these anyway, and can update them too
        for place, eqn in enumerate(self.eqns):
            is_old = rewritten.isdisjoint(variables(eqn.invars[:1]))
            if is_old and place not in self.spreads and _updates_window(eqn):
                updates.append(place)
            elif place in self.fused and not (is_old and self._name(place) in SAME_BYTES):
                rewritten.update(eqn.outvars)
        arrays = variables(
            v for n in updates for v in (self.eqns[n].invars[0], *self.eqns[n].outvars)
        )
        slices = [n for var in arrays for n in self.readers[var] if self._name(n) in SLICES]
        return updates + [n for n in slices if _is_window(self.eqns[n].outvars[0], self.eqns[n])]

    def sums_with_scatters(self) -> list[int]:
        """XLA turns `y + zeros.at[i].add(x)` into `y.at[i].add(x)`, and never makes the zeros."""
        sums = (n for n in self.fused if self._name(n) in ("add", "add_any"))
        return [
            n for n in sums if any(map(self._scatters_into_zeros, variables(self.eqns[n].invars)))
        ]

    def far_from_large(self) -> set[int]:
        """Small equations that neither feed a large one nor follow from one."""
        large = self.pinned | {n for n in self.fused if _size(self.eqns[n]) >= SMALL}
        after, before = set(large), set(large)
        for place in sorted(self.fused):
            if not after.isdisjoint(self.flow.predecessors(place)):
                after.add(place)
        for place in sorted(self.fused, reverse=True):
            if not before.isdisjoint(self.flow.successors(place)):
                before.add(place)
        return self.fused - after - before

    def leave_views_for_xla(self) -> None:
        """A kernel would have to copy a view of what is in memory anyway for XLA to read it."""
        views = [n for n in sorted(self.fused) if self._name(n) in VIEWS]
        only_for_xla: set[int] = set()
        for place in reversed(views):
            readers = list(self.flow.successors(place))
            if readers and all(n in only_for_xla or n not in self.fused for n in readers):
                only_for_xla.add(place)
        for place in views:
            eqn = self.eqns[place]
            is_free = place in only_for_xla and all(map(self._is_in_memory, variables(eqn.invars)))
            if is_free or self._transposes_product(place):
                self.leave([place], FOLDED)

    def no_gain_from(self, region: set[int]) -> Refusal | None:
        """Kernels gain on reductions, costly functions, and arithmetic on rearranged arrays."""
        names = {inner.primitive.name for n in region for inner in within(self.eqns[n])}
        large = [e for n in region for e in within(self.eqns[n]) if _size(e) >= SMALL]
        results = [v for n in region for v in self.eqns[n].outvars if self._is_in_memory(v)]
        most = CHEAP_ONCE if sum(elements(v.aval) >= SMALL for v in results) == 1 else CHEAP
        if not self.pinned.isdisjoint(region) or not all(_is_light(e, most) for e in large):
            return None
        neighbours = {other for n in region for other in nx.all_neighbors(self.flow, n)} - region
        if any(self._name(n) in _CONTRACTIONS or n in self.reasons for n in neighbours):
            return FOLDED
        return ONE_LOOP if names <= VIEWS or names.isdisjoint(MOVES) else None

    def _name(self, place: int) -> str:
        return self.eqns[place].primitive.name

    def _is_in_memory(self, var: Var) -> bool:
        if var in self.results or self.producer.get(var) not in self.fused:
            return True
        return not self.fused.issuperset(self.readers[var])

    def _spreads_over_rows(self, place: int, from_data: set[Var]) -> bool:
        """Such as `zeros.at[arange(n), labels].add(x)`, which is a comparison with an iota."""
        eqn = self.eqns[place]
        if not (self._name(place).startswith("scatter") and has_rule(eqn)):
            return False
        if not from_data.isdisjoint(variables(eqn.invars[:1])) or elements(eqn.invars[2].aval) < 2:
            return False
        tables = [self.producer[var] for var in variables(eqn.invars[1:2]) if var in self.producer]
        columns = [x for n in tables if self._name(n) == "concatenate" for x in self.eqns[n].invars]
        return sum(var not in from_data for var in variables(columns)) >= max(len(columns) - 1, 1)

    def _transposes_product(self, place: int) -> bool:
        """XLA swaps the factors instead. The gradient of every weight matrix is such a one.

        That of a matrix which was transposed for its product is transposed twice.
        """
        if self._name(place) != "transpose" or len(self.eqns[place].params["permutation"]) != 2:
            return False
        source = next(self.flow.predecessors(place), None)
        return source is not None and (
            self._name(source) == "dot_general"
            or (source in self.reasons and self._transposes_product(source))
        )

    def _scatters_into_zeros(self, var: Var) -> bool:
        place = self.producer.get(var)
        if place is None or place in self.fused or self._name(place) != "scatter-add":
            return False
        arrays = variables(self.eqns[place].invars[:1])
        fills = (self.eqns[self.producer[x]] for x in arrays if x in self.producer)
        is_only_added = len(self.readers[var]) == 1 and var not in self.results
        return is_only_added and any(map(_makes_zeros, fills))


def _has_kernel(eqn: JaxprEqn, from_data: set[Var]) -> bool:
    name = eqn.primitive.name
    # A trial cannot see that indices made from iotas are regular, so those get the benefit.
    has_data_indices = name.startswith("scatter") and not from_data.isdisjoint(
        variables(eqn.invars[1:2])
    )
    if has_data_indices or name == "conv_general_dilated":
        return is_accepted(eqn)
    return has_rules(eqn)


def _makes_zeros(eqn: JaxprEqn) -> bool:
    is_fill = eqn.primitive.name == "broadcast_in_dim" and isinstance(eqn.invars[0], Literal)
    return is_fill and not np.any(eqn.invars[0].val)  # type: ignore[union-attr]


def _size(eqn: JaxprEqn) -> int:
    """The elements that running it touches in its largest array."""
    touched = eqn.outvars if eqn.primitive.name in SLICES else (*eqn.invars, *eqn.outvars)
    return max((elements(atom.aval) for atom in touched), default=0)


def _is_light(eqn: JaxprEqn, most: int) -> bool:
    name = eqn.primitive.name
    if name in OPERATIONS:
        return OPERATIONS[name].cost <= most
    return name in VIEWS or name in CHEAP_WITHOUT_ROW


def _updates_window(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name == "dynamic_update_slice":
        return _is_window(eqn.invars[1], eqn)
    # One index for each row is a comparison with an iota, and no window: see the import rule.
    is_scatter = name.startswith("scatter")
    if not is_scatter or eqn.params["dimension_numbers"].operand_batching_dims:
        return False
    return _is_window(eqn.invars[2], eqn)


def _is_window(part: Any, eqn: JaxprEqn) -> bool:
    whole = elements(eqn.invars[0].aval)
    return whole >= SMALL and elements(part.aval) <= WINDOW_SHARE * whole
