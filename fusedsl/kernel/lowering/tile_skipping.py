"""Tile skipping: limits a loop over tiles to the iterations that a mask on indices leaves visible.

With a causal mask `j <= i` on tiles of 64 rows and 32 columns:

    for column_tile < 128:   ->   for column_tile < 128, while column_tile <= 2 * row_tile + 1:

hiding_masks.py finds the constraints on elements, and this module turns them into limits of loops.
A hidden tile is not computed, so a NaN or an infinity in it does not spread.
"""

from collections.abc import Container

from fusedsl.analysis.relations import holds
from fusedsl.ir.index import ALWAYS, FloorDiv, Index, Predicate, Var
from fusedsl.ir.tensor import TensorView
from fusedsl.kernel.lowering.compute_at import reads_in_step
from fusedsl.kernel.lowering.hiding_masks import visibility_constraints
from fusedsl.kernel.lowering.loop_tree import Loop, Nest


def unmasked_iterations(loop: Loop, outputs: Container[TensorView]) -> Predicate:
    """Return where an iteration of `loop` may matter to any of the nests in it.

    Each constraint is linear in the loop's variable, and has only those of outer loops beside it.
    """
    needs: list[set[Index]] = []
    for nest in loop.nests:
        around = nest.loops[: loop.depth + 1]
        serial = [x.variable for x in around if not x.is_grid and x.variable.extent > 1]
        if any(variable in nest.reduced for variable in serial):
            own = (_constraint_on_tiles(c, nest, loop) for c in visibility_constraints(nest.body))
            needs.append(set(Predicate.all_of(c for c in own if c is not None).constraints))
        elif not nest.consumers or any(t in outputs for t in nest.body.tensors):
            return ALWAYS
        else:  # a producer is needed where its consumers are
            later = [reader for reader in nest.consumers if reader not in loop.nests]
            if not all(_reads_same_iteration(reader, nest, loop) for reader in later):
                return ALWAYS
            for other in dict.fromkeys(reader.loops[loop.depth] for reader in later):
                limit = unmasked_iterations(other, outputs)
                renamed = limit.substitute({other.variable: Index.of(loop.variable)})
                needs.append(set(renamed.constraints))
    return Predicate.all_of(set.intersection(*needs) if needs else ())


def _reads_same_iteration(reader: Nest, producer: Nest, loop: Loop) -> bool:
    """Tell whether each iteration of a later loop reads only what that of `loop` wrote."""
    is_sibling = reader.depth_shared_with(producer) == loop.depth < len(reader.loops)
    if not is_sibling or producer.window or reader.window:
        return False
    return reads_in_step(producer.body, reader, reader.loops[: loop.depth + 1])


def _constraint_on_tiles(constraint: Index, nest: Nest, loop: Loop) -> Index | None:
    """Return a constraint on iterations that holds if `constraint` does for any element of one."""
    placed = best = nest.in_loops(constraint)[0]
    for variable in nest.variables[loop.depth + 1 :]:
        origin = dict.fromkeys(best.leaves, 0)
        last = variable.extent - 1
        rises = best.evaluate(origin | {variable: last}) >= best.evaluate(origin)
        best = best.substitute({variable: Index.of(last if rises else 0)})
    linear = _linear_in(best, loop.variable)
    if linear is None or not holds(Predicate((linear,)), Predicate((placed,))):
        return None
    return linear


def _linear_in(constraint: Index, variable: Var) -> Index | None:
    """Return an equivalent constraint in which `variable` is not divided, if there is one."""
    divisions = [(atom, c) for atom, c in constraint.terms if isinstance(atom, FloorDiv)]
    inside = [(atom, c) for atom, c in divisions if variable in atom.numerator.leaves]
    if not inside:
        return constraint if constraint.coefficient(variable) else None
    (atom, sign), rest = inside[0], constraint - Index(tuple(inside[:1]))
    if abs(sign) != 1 or variable in rest.leaves:
        return None
    scaled = rest * atom.divisor + atom.numerator * sign + (atom.divisor - 1 if sign < 0 else 0)
    return _linear_in(scaled, variable)
