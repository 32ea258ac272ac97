"""Loops and branches that the importer made: they verify, print and run as JAX's own."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusedsl_primitives as primitives
from fusedsl.backends.xla.evaluate import evaluate, run_by_xla
from fusedsl.frontend.importer import import_jaxpr, regions_in
from fusedsl.ir.control_flow import RegionOp, nested_exprs
from fusedsl.ir.edit.cloner import extract
from fusedsl.ir.verifier import fault_of, verify

X = np.arange(15, dtype=np.int32).reshape(5, 3) * 7 % 11


def running_total(x, reverse=False):
    scale = x.sum(0)
    return lax.scan(lambda h, row: (h * scale + row, h - row), scale, x, reverse=reverse)


def doubled(x, limit):
    return lax.while_loop(lambda s: s[0].sum() < limit, lambda s: (2 * s[0] + 1, s[1] + 1), (x, x))


def nested(x):
    def step(h, row):
        branches = [lambda: h + row, lambda: doubled(row, 40)[1], lambda: row.at[h[0] % 3].set(1)]
        return lax.switch(row[0] - 3, branches), ()

    return lax.scan(step, x[0], x)[0]


PROGRAMS = {
    "scan": running_total,
    "reversed": lambda x: running_total(x, reverse=True),
    "one step": lambda x: running_total(x[:1]),
    "no step": lambda x: running_total(x[:0]),
    "while": lambda x: doubled(x, 1000),
    "batched while": lambda x: jax.vmap(doubled)(x, 20 * x[:, 1]),
    "twice batched while": lambda x: jax.vmap(jax.vmap(doubled))(x, 20 * x[::-1]),
    "nested": nested,
}


def imported(function):
    jaxpr, _ = primitives.flatten(jax.make_jaxpr(function)(X))
    return import_jaxpr(jaxpr, "f", regions=regions_in(jaxpr)).fusion


def regions_of(fusion):
    return [x for x in nested_exprs(fusion.exprs()) if isinstance(x, RegionOp)]


def outline(fusion):
    return [(x.label, [y.type for y in x.bodies[0].outputs]) for x in regions_of(fusion)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_region_computes_what_was_imported(name):
    fusion, expected = imported(PROGRAMS[name]), jax.tree.leaves(PROGRAMS[name](jnp.asarray(X)))
    verify(fusion)
    assert regions_of(fusion)
    with jax.disable_jit():
        op_by_op = evaluate(fusion, jnp.asarray(X))
    for results in (op_by_op, jax.jit(run_by_xla(fusion))(X)):
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("name", ["reversed", "batched while", "twice batched while"])
def test_the_importer_reads_an_evaluated_region_back(name):
    fusion = imported(PROGRAMS[name])
    assert outline(imported(lambda x: evaluate(fusion, x))) == outline(fusion)


def test_bodies_are_printed_inside_their_operation():
    fusion = imported(nested)
    heads = [line for line in fusion.to_text(transforms=True).splitlines() if "def " in line]
    assert [head.index("def ") for head in heads] == [0, 8, 16, 16, 24, 16]
    lines = [line.strip() for line in fusion.to_dot().splitlines()]
    nodes = [line.split()[0] for line in lines if "label=" in line and "[" in line]
    assert len(nodes) == len(set(nodes))
    assert sum(line.startswith("subgraph cluster_") for line in lines) == 5


def with_results(region, pick):
    body = region.bodies[0]
    changed = extract("body", body.inputs, pick(body))
    return region.with_bodies([changed, *region.bodies[1:]], region.inputs)


FAULTS = [
    ("scan", lambda x: replace(x, length=4), "no row for each of 4 steps"),
    ("scan", lambda x: replace(x, num_carries=9), "9 carries"),
    ("scan", lambda x: replace(x, subgraphs=()), "one body"),
    ("scan", lambda x: replace(x, inputs=x.inputs[:-1]), "its body takes"),
    ("scan", lambda x: with_results(x, lambda body: []), "its carries go from"),
    ("while", lambda x: with_results(x, lambda body: body.outputs[1:]), "a test, of bool"),
    ("while", lambda x: with_results(x, lambda body: body.outputs[:2]), "its carries go from"),
    ("switch", lambda x: replace(x, subgraphs=()), "needs a branch"),
    ("switch", lambda x: with_results(x, lambda body: []), "one branch gives"),
]


@pytest.mark.parametrize(("label", "damage", "message"), FAULTS)
def test_the_verifier_finds_a_damaged_region(label, damage, message):
    [region] = [x for x in regions_of(imported(nested)) if x.label == label]
    assert message in fault_of(damage(region))
