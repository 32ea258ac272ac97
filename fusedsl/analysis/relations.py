"""Indices and predicates as isl sets, for the questions that their own algebra cannot settle.

isl's work on a question is limited. Where it gives up, the answer here is no, so each caller must
ask in such a way that no is safe. Only `proves` tells that from a real no.
"""

from collections.abc import Iterable, Sequence, Set

from fusedsl.ir.index import ALWAYS, NEVER, FloorDiv, Index, Leaf, Predicate, Var
from fusedsl.support import limits


def never_equal(a: Sequence[Index], b: Sequence[Index]) -> bool:
    """Return whether no point of one is a point of the other, whatever iterations they are in."""
    apart = twins(leaf for index in b for leaf in index.leaves)
    differences = [x - y.substitute(apart) for x, y in zip(a, b, strict=True)]
    return holds(NEVER, all_zero(differences))


def twins(leaves: Iterable[Leaf]) -> dict[Leaf, Index]:
    """Return the same quantities in another iteration, in which data may differ too."""
    return {leaf: Index.of(Var(f"{leaf.name}'", leaf.extent)) for leaf in leaves}


def all_zero(indices: Sequence[Index]) -> Predicate:
    return Predicate.all_of([*indices, *(-index for index in indices)])


def holds(claim: Predicate, where: Predicate) -> bool:
    """Return whether `claim` is known to be true at every point at which `where` is."""
    try:
        return proves(claim, where)
    except limits.LimitError:
        return False


def proves(claim: Predicate, where: Predicate) -> bool:
    """Return whether `claim` is true wherever `where` is. Raises LimitError if isl gives up."""
    claim = claim.given(where)
    if not claim.constraints or where == NEVER:
        return True
    return not _has_plain_counterexample(claim, where) and _is_subset(where, claim)


def _has_plain_counterexample(claim: Predicate, where: Predicate) -> bool:
    """Try the origin and two points on each axis, which refute nearly all false claims."""
    origin = dict.fromkeys(claim.leaves | where.leaves, 0)
    on_axes = ({x: n} for x in claim.leaves if x.extent > 1 for n in (1, x.extent - 1))
    return any(
        all(constraint.evaluate(point) >= 0 for constraint in where.constraints)
        and any(constraint.evaluate(point) < 0 for constraint in claim.constraints)
        for point in (origin | moved for moved in ({}, *on_axes))
    )


def reaches_all(where: Predicate, variables: Set[Leaf]) -> bool:
    """Return whether `where` holds at each value of `variables`, for some value of the others."""
    try:
        return _is_subset(ALWAYS, where, free=where.leaves - variables)
    except limits.LimitError:
        return False


def _is_subset(part: Predicate, whole: Predicate, free: Set[Leaf] = frozenset()) -> bool:
    """Ask isl to compare two sets of points, with `whole` stretched without end along `free`."""
    import islpy  # not at the top: most programs never get here, and the import is slow

    leaves = sorted(part.leaves | whole.leaves, key=lambda leaf: leaf.name)
    names = {leaf: f"x{axis}" for axis, leaf in enumerate(leaves)}
    context = islpy.Context()  # its own, so that no other thread's work counts against it
    context.set_max_operations(limits.ISL_OPERATIONS)
    try:
        stretched = islpy.Set(_set_text(names, whole), context)
        for axis in sorted(map(leaves.index, free)):
            stretched = stretched.eliminate(islpy.dim_type.set, axis, 1)
        return islpy.Set(_set_text(names, part), context).is_subset(stretched)
    finally:  # isl sometimes hides that it gave up
        try:
            islpy.Set("{ [] }", context)  # fails only if the count has run out
        except islpy.Error:
            limit = f"the limit of {limits.ISL_OPERATIONS:,} operations"
            raise limits.LimitError(f"isl gave up on a question about indices at {limit}") from None


def _set_text(names: dict[Leaf, str], where: Predicate) -> str:
    clauses = [f"0 <= {name} < {leaf.extent}" for leaf, name in names.items()]
    clauses += [f"{_text(constraint, names)} >= 0" for constraint in where.constraints]
    return f"{{ [{', '.join(names.values())}] : {' and '.join(clauses) or 'true'} }}"


def _text(index: Index, names: dict[Leaf, str]) -> str:
    terms = [
        f"{coefficient} * floor(({_text(atom.numerator, names)}) / {atom.divisor})"
        if isinstance(atom, FloorDiv)
        else f"{coefficient} * {names[atom]}"
        for atom, coefficient in index.terms
    ]
    return " + ".join([*terms, str(index.constant)])
