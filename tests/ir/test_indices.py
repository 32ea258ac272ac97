"""Random indices and predicates against plain integers, at every point of a small space."""

import itertools
import math
import random

import numpy as np
import pytest

from fusedsl.ir.index import ALWAYS, NEVER, FloorDiv, Index, Predicate, Var, flatten, unflatten

VARIABLES = [Var("a", 12), Var("b", 5), Var("c", 8), Var("unit", 1)]
POINTS = dict(zip(VARIABLES, np.indices([v.extent for v in VARIABLES]).reshape(4, -1), strict=True))
ZEROS = POINTS[VARIABLES[-1]]
CASES = 150

pytestmark = pytest.mark.parametrize("seed", range(4))


def values_of(index, points=POINTS):
    total = ZEROS + index.constant
    for atom, coefficient in index.terms:
        is_division = isinstance(atom, FloorDiv)
        value = values_of(atom.numerator, points) // atom.divisor if is_division else points[atom]
        total = total + coefficient * value
    return total


def where(predicate, points=POINTS):
    return np.all([ZEROS == 0, *(values_of(m, points) >= 0 for m in predicate.constraints)], axis=0)


def random_index(choose, depth=3):
    """An index, and the same arithmetic on integers."""
    if not depth:
        variable = choose.choice(VARIABLES)
        return Index.of(variable), POINTS[variable]
    left, right = random_index(choose, depth - 1), random_index(choose, choose.randrange(depth))
    k, m = choose.randint(-13, 13), choose.choice([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 60])
    operation = choose.choice(
        [
            lambda x, y: x * m + y,
            lambda x, y: x - y * k,
            lambda x, y: k - x,
            lambda x, y: (x + k) // m,
            lambda x, y: (x + y) // m,
            lambda x, y: x % m,
            lambda x, y: x // m * k + x % m,
        ]
    )
    return operation(left[0], right[0]), operation(left[1], right[1])


def random_predicate(choose, pool):
    """Its constraints come from `pool`, so that predicates overlap, and mostly cut the space."""
    constraints = []
    for index, values in choose.choices(pool, k=choose.randint(0, 3)):
        sign, limit = choose.choice([1, -1, 2]), int(choose.choice(values)) + choose.randint(-1, 1)
        constraints.append(((index - limit) * sign, (values - limit) * sign))
    truth = np.all([ZEROS == 0, *(values >= 0 for _, values in constraints)], axis=0)
    return Predicate.all_of(constraint for constraint, _ in constraints), truth


def random_substitution(choose):
    """Replacements stay in their variables' ranges, which simplification has relied on."""
    replaced = {v: random_index(choose, 2) for v in choose.sample(VARIABLES, 2)}
    indices = {v: index % v.extent for v, (index, _) in replaced.items()}
    return indices, POINTS | {v: values % v.extent for v, (_, values) in replaced.items()}


def test_values_and_bounds(seed):
    choose = random.Random(seed)
    for _ in range(4 * CASES):
        index, values = random_index(choose, choose.randint(1, 4))
        assert (values_of(index) == values).all(), index
        low, high = index.bounds
        assert low <= values.min() and values.max() <= high, index
        if index.is_linear:
            assert (low, high) == (values.min(), values.max()), index
        assert all(np.abs(values).max() < 2**bits for bits in range(12) if index.fits(bits)), index


def test_machine_division_floors_a_numerator_made_positive(seed):
    choose = random.Random(seed)
    atoms = [atom for _ in range(CASES) for atom in random_index(choose)[0].atoms()]
    divisions = [atom for atom in atoms if isinstance(atom, FloorDiv)]
    assert divisions
    for division in divisions:
        numerator, lowest = division.made_positive()
        assert values_of(numerator).min() >= 0
        quotient = values_of(division.numerator) // division.divisor
        assert (values_of(numerator) // division.divisor + lowest == quotient).all()


def test_substitution(seed):
    choose = random.Random(seed)
    for _ in range(CASES):
        (index, _), (replacements, points) = random_index(choose), random_substitution(choose)
        assert (values_of(index.substitute(replacements)) == values_of(index, points)).all(), index


def test_unflatten_is_numpys_and_flatten_undoes_it(seed):
    choose = random.Random(seed)
    for _ in range(CASES):
        shape = choose.choices([1, 2, 3, 4, 5, 8], k=choose.randint(1, 4))
        offset, values = (x % math.prod(shape) for x in random_index(choose, 2))
        coordinates = unflatten(offset, shape)
        expected = np.unravel_index(values, shape)
        np.testing.assert_array_equal(list(map(values_of, coordinates)), expected)
        assert (values_of(flatten(coordinates, shape)) == values).all()


def test_flatten_and_unflatten_of_variables_cancel(seed):
    for variables in list(itertools.permutations(VARIABLES))[seed::4]:
        shape, coordinates = [v.extent for v in variables], tuple(map(Index.of, variables))
        offset = flatten(coordinates, shape)
        assert unflatten(offset, shape) == coordinates
        assert flatten(unflatten(offset, shape[::-1]), shape[::-1]) == offset


def test_predicates(seed):
    choose = random.Random(seed)
    for _ in range(CASES):
        pool = [random_index(choose, choose.randint(0, 3)) for _ in range(2)]
        (claim, truth), (facts, known) = (random_predicate(choose, pool) for _ in range(2))
        assert (where(claim) == truth).all(), claim
        assert (where(claim & facts) == (truth & known)).all(), (claim, facts)
        assert (where(claim.given(facts)) == truth)[known].all(), (claim, facts)
        assert claim.given(claim) == ALWAYS or not truth.any(), claim
        replacements, points = random_substitution(choose)
        assert (where(claim.substitute(replacements)) == where(claim, points)).all(), claim


def test_within(seed):
    choose = random.Random(seed)
    for _ in range(CASES):
        (index, values), extent = random_index(choose), choose.randint(1, 40)
        assert (where(Predicate.within(index, extent)) == np.isin(values, range(extent))).all()
    a = Index.of(VARIABLES[0])
    assert (Predicate.within(a, 12), Predicate.within(a + 12, 12)) == (ALWAYS, NEVER)
