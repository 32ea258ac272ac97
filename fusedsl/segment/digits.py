"""Splitting the axes of several loop nests until they step through their tensors alike.

A reshape makes one nest's axis a piece of another's. Splitting both into digits, as of a
mixed-radix number, brings back a one-to-one match between their loops.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusedsl.access.body import Body
from fusedsl.ir.index import FloorDiv, Index, Var, flatten
from fusedsl.ir.tensor import TensorView


class Access(NamedTuple):
    body: Body
    tensor: TensorView
    offset: Index  # in terms of the body's digits
    is_write: bool


class Digits:
    def __init__(self, bodies: Sequence[Body]) -> None:
        self.bodies = bodies
        # For each variable of a body, its digits from the outermost. A unit axis has one.
        self.of = {variable: [variable] for body in bodies for variable in body.variables}
        self.values: dict[Var, Index] = {}  # of the variables that are split
        self.accesses = self._accesses()
        while cuts := dict(self._cuts()):
            self._split(cuts)
            self.accesses = self._accesses()

    def of_body(self, body: Body) -> list[Var]:
        return [digit for variable in body.variables for digit in self.of[variable]]

    def _accesses(self) -> list[Access]:
        found = []
        for body in self.bodies:
            written = body.written.substitute(self.values)
            found += [Access(body, tensor, written, True) for tensor in body.tensors]
            for read in body.reads:
                found.append(Access(body, read.tensor, read.offset.substitute(self.values), False))
        return found

    def _cuts(self) -> Iterator[tuple[Var, int]]:
        """Digits to split, each with the extent of the inner part."""
        strides: dict[TensorView, set[int]] = defaultdict(set)
        for access in self.accesses:
            strides[access.tensor].update(abs(stride) for _, stride in access.offset.terms)
        for access in self.accesses:
            yield from _crossings(access.offset, sorted(strides[access.tensor]))
            for atom in access.offset.atoms():
                if isinstance(atom, FloorDiv):
                    yield from _crossings(atom.numerator, [atom.divisor])

    def _split(self, cuts: dict[Var, int]) -> None:
        for variable, digits in self.of.items():
            if cuts.keys().isdisjoint(digits):
                continue
            extents: list[int] = []
            for digit in digits:
                inner = cuts.get(digit)
                extents += [digit.extent] if inner is None else [digit.extent // inner, inner]
            digits[:] = [Var(f"{variable.name}_{place}", n) for place, n in enumerate(extents)]
            self.values[variable] = flatten([Index.of(digit) for digit in digits], extents)


def _crossings(index: Index, boundaries: Sequence[int]) -> Iterator[tuple[Var, int]]:
    """The variables whose steps in `index` add up to a boundary, a whole number of times."""
    for atom, stride in index.terms:
        if isinstance(atom, Var):
            for boundary in boundaries:
                steps, rest = divmod(boundary, abs(stride))
                if not rest and 1 < steps < atom.extent and atom.extent % steps == 0:
                    yield atom, steps
