"""Which turns of a loop over tiles can matter, where a mask on indices hides whole tiles.

A hidden tile is not computed, so a NaN or an infinity in it does not spread.
"""

from __future__ import annotations

from collections.abc import Container

from fusedsl.access.relations import holds
from fusedsl.ir.index import FloorDiv, Index, Var
from fusedsl.ir.predicate import ALWAYS, Predicate
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.hiding import hiding_margins
from fusedsl.kernel.loop_tree import Loop, Nest
from fusedsl.kernel.placing import reads_in_step


def turns_that_matter(loop: Loop, outputs: Container[TensorView]) -> Predicate:
    """Each margin is linear in the loop's variable, and has only outer loops' beside it."""
    needs: list[set[Index]] = []
    for nest in loop.nests:
        around = nest.loops[: loop.depth + 1]
        if any(
            x.variable in nest.reduced and not x.is_grid and x.variable.extent > 1 for x in around
        ):
            own = {_for_some_element(margin, nest, loop) for margin in hiding_margins(nest.body)}
            needs.append(set(Predicate.all_of(m for m in own if m is not None).margins))
        elif not nest.consumers or any(t in outputs for t in nest.body.tensors):
            return ALWAYS
        else:
            later = [reader for reader in nest.consumers if reader not in loop.nests]
            if not all(_reads_turn_by_turn(reader, nest, loop) for reader in later):
                return ALWAYS
            for other in dict.fromkeys(reader.loops[loop.depth] for reader in later):
                renamed = {other.variable: Index.of(loop.variable)}
                needs.append(set(turns_that_matter(other, outputs).substitute(renamed).margins))
    return Predicate.all_of(set.intersection(*needs) if needs else ())


def _reads_turn_by_turn(reader: Nest, producer: Nest, loop: Loop) -> bool:
    """Tells whether each turn of a later loop reads only what the same turn of `loop` wrote."""
    is_sibling = reader.depth_shared_with(producer) == loop.depth < len(reader.loops)
    if not is_sibling or producer.window or reader.window:
        return False
    return reads_in_step(producer.body, reader, reader.loops[: loop.depth + 1])


def _for_some_element(margin: Index, nest: Nest, loop: Loop) -> Index | None:
    """A margin of the loops that holds wherever `margin` does for any element of a turn."""
    placed = best = nest.in_loops(margin)[0]
    for variable in nest.variables[loop.depth + 1 :]:
        origin = dict.fromkeys(best.leaves, 0)
        last = variable.extent - 1
        rises = best.evaluate(origin | {variable: last}) >= best.evaluate(origin)
        best = best.substitute({variable: Index.of(last if rises else 0)})
    linear = _linear_in(best, loop.variable)
    if linear is None or not holds(Predicate((linear,)), Predicate((placed,))):
        return None
    return linear


def _linear_in(margin: Index, variable: Var) -> Index | None:
    """An equivalent margin that does not divide `variable`."""
    inside = [
        (a, c)
        for a, c in margin.terms
        if isinstance(a, FloorDiv) and variable in a.numerator.leaves
    ]
    if not inside:
        return margin if margin.coefficient(variable) else None
    (atom, sign), rest = inside[0], margin - Index(tuple(inside[:1]))
    if abs(sign) != 1 or variable in rest.leaves:
        return None
    scaled = rest * atom.divisor + atom.numerator * sign + (atom.divisor - 1 if sign < 0 else 0)
    return _linear_in(scaled, variable)
