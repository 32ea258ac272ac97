"""Indices and predicates as isl sets, for the questions that their own algebra cannot settle."""

from collections.abc import Iterable, Sequence, Set

from fusedsl.ir.index import FloorDiv, Index, Leaf, Var
from fusedsl.ir.predicate import NEVER, Predicate


def always_equal(a: Index, b: Index, where: Predicate) -> bool:
    return holds(all_zero([a - b]), where)


def never_equal(a: Sequence[Index], b: Sequence[Index]) -> bool:
    """Whether no point of one is a point of the other, with their variables chosen apart."""
    apart = twins(leaf for index in b for leaf in index.leaves)
    differences = [x - y.substitute(apart) for x, y in zip(a, b, strict=True)]
    return holds(NEVER, all_zero(differences))


def is_one_to_one(point: Sequence[Index], variables: Sequence[Var]) -> bool:
    """Whether different values of `variables` always give different points."""
    apart = twins([*variables, *(leaf for index in point for leaf in index.leaves)])
    return holds(
        all_zero([Index.of(variable) - apart[variable] for variable in variables]),
        all_zero([index - index.substitute(apart) for index in point]),
    )


def twins(leaves: Iterable[Leaf]) -> dict[Leaf, Index]:
    """The same quantities in another iteration, in which data may differ too."""
    return {leaf: Index.of(Var(f"{leaf.name}'", leaf.extent)) for leaf in leaves}


def all_zero(indices: Sequence[Index]) -> Predicate:
    return Predicate.all_of([*indices, *(-index for index in indices)])


def holds(claim: Predicate, where: Predicate) -> bool:
    """Whether `claim` is true at every point at which `where` is."""
    claim = claim.given(where)
    if not claim.margins or where == NEVER:
        return True
    import islpy  # not at the top: most programs never get here, and the import is slow

    names = _names([*claim.margins, *where.margins])
    points = islpy.Set(_set_text(names, where.margins))
    return points.is_subset(islpy.Set(_set_text(names, claim.margins)))


def reaches_all(where: Predicate, variables: Set[Leaf]) -> bool:
    """Whether each value of `variables` has some value of the others for which `where` holds."""
    import islpy

    names = _names(where.margins)
    points, everywhere = (islpy.Set(_set_text(names, m)) for m in (where.margins, ()))
    for place, leaf in enumerate(names):
        if leaf not in variables:
            points = points.eliminate(islpy.dim_type.set, place, 1)
    return everywhere.is_subset(points)


def _names(indices: Iterable[Index]) -> dict[Leaf, str]:
    leaves = sorted({leaf for index in indices for leaf in index.leaves}, key=lambda x: x.name)
    return {leaf: f"x{number}" for number, leaf in enumerate(leaves)}


def _set_text(names: dict[Leaf, str], margins: Sequence[Index]) -> str:
    constraints = [f"0 <= {name} < {leaf.extent}" for leaf, name in names.items()]
    constraints += [f"{_text(margin, names)} >= 0" for margin in margins]
    return f"{{ [{', '.join(names.values())}] : {' and '.join(constraints) or 'true'} }}"


def _text(index: Index, names: dict[Leaf, str]) -> str:
    terms = [
        f"{coefficient} * floor(({_text(atom.numerator, names)}) / {atom.divisor})"
        if isinstance(atom, FloorDiv)
        else f"{coefficient} * {names[atom]}"
        for atom, coefficient in index.terms
    ]
    return " + ".join([*terms, str(index.constant)])
