"""A Fusion under a schedule: which tensors have loop nests, and where each nest lies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fusedsl.errors import FusionError
from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.domain import TensorDomain
from fusedsl.ir.fusion import Expr, Fusion
from fusedsl.ir.nodes import OpaqueOp, ReductionOp
from fusedsl.ir.tensor import TensorView
from fusedsl.loops.independence import is_free
from fusedsl.support import limits


class Place(NamedTuple):
    """The place of a nest: inside the first `depth` loops of `beside`."""

    beside: TensorView
    depth: int
    # Those are normally its own first loops too. If they cannot be, and this allows it, its own
    # lie inside them and run over just the window that its readers need in one iteration.
    may_be_windowed: bool = False


class Derivation(NamedTuple):
    """A tensor that a step adds: a copy "before" or "after" `source`, or its "partial" results."""

    role: str
    source: TensorView
    reduction: TensorDomain | None = None  # for "partial": the loops that it was cut from

    @property
    def name(self) -> str:
        return f"{self.source.name}.{self.role}"


def is_given(tensor: TensorView) -> bool:
    """Tell whether a loop, a branch or its kernel makes `tensor`, so that no nest does."""
    return isinstance(tensor.definition, RegionOp | OpaqueOp)


def read_by_loops(exprs: Iterable[Expr]) -> Iterator[TensorView]:
    """Yield what must be in memory for the loops and branches among `exprs`, or for their calls."""
    for expr in exprs:
        if isinstance(expr, OpaqueOp):
            yield from expr.inputs
        elif isinstance(expr, RegionOp):
            yield from (x for x in map(_behind_views, expr.inputs) if not is_free(x.definition))


def _behind_views(tensor: TensorView) -> TensorView:
    while (view := tensor.definition) and is_free(view) and view.inputs:
        [tensor] = view.inputs
    return tensor


@dataclass
class Nests:
    """The loop nests of a Fusion. A tensor with no nest is recomputed wherever it is read."""

    tensors: dict[str, TensorView]
    places: dict[TensorView, Place | None]  # None: in no other nest's loops
    essential: frozenset[TensorView] = frozenset()  # outputs, reductions and what loops read
    by_hand: set[TensorView] = field(default_factory=set)  # whose loops no scheduler may choose
    derived: dict[TensorView, Derivation] = field(default_factory=dict)
    guests: Counter[TensorView] = field(default_factory=Counter)  # nests placed beside each

    @staticmethod
    def of(fusion: Fusion) -> Nests:
        exprs = fusion.exprs()
        stored = [*fusion.outputs, *read_by_loops(exprs)]
        essential = [expr.output for expr in exprs if isinstance(expr, ReductionOp)]
        essential += [t.definition.output for t in stored if t.definition and not is_given(t)]
        tensors = {tensor.name: tensor for tensor in fusion.container.of(TensorView)}
        return Nests(tensors, dict.fromkeys(essential), frozenset(essential))

    def named(self, name: str) -> TensorView:
        """Look a tensor up by name. The first result of a reduction stands for all of them."""
        if name not in self.tensors:
            raise FusionError(f"there is no tensor {name!r} that an output needs")
        tensor = self.tensors[name]
        return tensor.definition.output if tensor.definition and not is_given(tensor) else tensor

    def domain_of(self, tensor: TensorView) -> TensorDomain:
        """Return the loops of `tensor`, and give it a nest if it has none yet."""
        if tensor.definition is None and tensor not in self.derived:
            raise FusionError(f"{tensor.name} is an input and has no loops: use cache_after()")
        if not is_given(tensor):
            self.places.setdefault(tensor, None)
        return tensor.domain

    def host(self, tensor: TensorView) -> TensorDomain:
        """Return the loops of `tensor`, for another nest to lie in."""
        if is_given(tensor):
            raise FusionError(f"{tensor.name} is made by a loop or a branch, in its own kernel")
        return self.domain_of(tensor)

    def place(self, tensor: TensorView, place: Place) -> None:
        self.domain_of(tensor)
        loops = self.host(place.beside).leaf
        if not 0 <= place.depth <= len(loops):
            raise FusionError(f"the depth must be from 0 to {len(loops)}, for the loops {loops}")
        outer: Place | None = place
        depth = 1
        while outer is not None:
            limits.check_limit(depth := depth + 1, limits.HAND_KERNEL_NESTS, "nests in a kernel")
            if outer.beside is tensor:
                raise FusionError(f"{tensor.name} would lie inside its own loops")
            outer = self.places[outer.beside]
        self._vacate(tensor)
        self.places[tensor] = place
        self.guests[place.beside] += 1

    def _vacate(self, tensor: TensorView) -> None:
        if (place := self.places.get(tensor)) is not None:
            self.guests[place.beside] -= 1

    def outermost(self, tensor: TensorView) -> TensorView:
        """Return the top-level nest in whose loops `tensor` lies."""
        while (place := self.places.get(tensor)) is not None:
            tensor = place.beside
        return tensor

    def inline(self, tensor: TensorView) -> None:
        if tensor in self.essential:
            raise FusionError(
                f"{tensor.name} is an output, a reduction or read by a loop: it needs a nest"
            )
        if self.guests[tensor]:
            raise FusionError(f"another nest lies in the loops of {tensor.name}")
        self._vacate(tensor)
        self.places.pop(tensor, None)

    def derive(self, derivation: Derivation, domain: TensorDomain) -> None:
        source = derivation.source
        if source in self.derived:
            raise FusionError(f"{source.name} was itself made by a step")
        roles = ("before", "after", "partial")
        siblings = {role for role in roles if Derivation(role, source).name in self.tensors}
        if derivation.role in siblings or {"before", "partial"} <= siblings | {derivation.role}:
            raise FusionError(f"{source.name} has such a tensor already")
        has_several_results = source.definition and len(source.definition.outputs) > 1
        if has_several_results and derivation.role != "partial":
            raise FusionError(f"{source.name} is one of several results of a reduction")
        # A placeholder in a Fusion of its own: `insert_derived_tensors` makes the real one.
        tensor = TensorView(Fusion(), source.type)
        tensor.name, tensor.domain = derivation.name, domain
        self.tensors[tensor.name], self.places[tensor] = tensor, None
        self.derived[tensor] = derivation
