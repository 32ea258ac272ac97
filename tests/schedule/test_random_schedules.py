"""Any legal schedule gives the unscheduled result, in the loops that it asks for."""

import collections
import functools
import random as python_random

import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, fuse, ops
from fusedsl.kernel import nodes
from fusedsl.schedule.steps import STEPS
from fuzz.schedules import finish, transform
from tests.helpers.checking import random
from tests.helpers.kernels import lowered_kernels, statements

SEEDS = range(40)


# On integers, so that every order of summing gives the same bits. Each gives its output first.
def centred(x, y):
    doubled = x * 2 + y
    total = ops.sum(doubled, axis=-1)
    return doubled - ops.expand_dims(total, -1), [doubled, total]


def columns(x, y):
    product = x * y
    return ops.sum(product, axis=(0, 1)), [product]


def transposed(x, y):
    shifted = x + 3
    return ops.transpose(shifted * y, (1, 0, 2)), [shifted]


def stencil(x, y):
    mixed = x - y
    return mixed[:, 1:] * 3 + mixed[:, :-1], [mixed]


def extremes(x, y):
    peak = ops.max(x * y, axis=2)
    return ops.sum(peak, axis=1), [peak]


def built(program, shape):
    fusion = Fusion(program.__name__)
    with FusionGuard(fusion):
        inputs = [fusion.input(shape, "int32"), fusion.input(shape[-1:], "int32")]
        output, inner = program(*inputs)
        fusion.output(output)
    return fusion, inputs, output, inner


def schedule(draw, inputs, output, inner, has_scratch):
    """Without scratch memory, few nests can lie inside others: it draws them more rarely."""
    placed = 0.7 if has_scratch else 0.15
    others = [tensor for tensor in inner if draw.random() < 0.6]
    if draw.random() < 0.25:
        others.append(draw.choice(inputs).cache_after())
    if draw.random() < 0.2:
        others.append(output.cache_before())
    for _ in range(draw.randint(1, 3)):
        transform(draw, output)
    reduced = [place for place, axis in enumerate(output.domain.leaf) if axis.is_reduction]
    if len(reduced) > 1 and draw.random() < 0.7:
        others.append(output.rfactor(draw.sample(reduced, len(reduced) - 1)))
    finish(draw, output)
    if draw.random() < 0.35:
        for tensor in [inner[0], *others]:
            tensor.stage()
        output.spread_transforms()
        place = draw.choice([inner[0].compute_with, inner[0].compute_at])
        place(output, 1 if has_scratch else -1)
        return
    is_placed = draw.random() < placed
    loops = sum(not axis.parallel_type.is_in_tile for axis in output.domain.leaf)
    for tensor in others:
        transform(draw, tensor)
        finish(draw, tensor, may_use_grid=not is_placed)
    if is_placed:
        depth = draw.randint(1, loops)
        for tensor in [*others, *(t for t in inner if t.definition.label in ("sum", "max"))]:
            tensor.compute_at(output, depth)


def has_loops_of(kernel, tensor):
    def extents(*kinds):
        return [
            a.extent for a in tensor.domain.leaf if a.parallel_type.value in kinds and a.extent > 1
        ]

    serial = collections.Counter(loop.variable.extent for loop in statements(kernel, nodes.ForLoop))
    tiles = {v.extent for statement in nodes.walk(kernel.body) for v in statement.tile}
    return (
        [variable.extent for variable in kernel.grid if variable.extent > 1] == extents("grid")
        and collections.Counter(extents("serial")) <= serial
        and tiles >= set(extents("unroll", "vectorize"))
    )


@functools.cache
def unscheduled(program, shape):
    arguments = random(shape, "int32"), random(shape[-1:], "int32")
    return arguments, fuse(built(program, shape)[0], backend="xla")(*arguments)


def run(backend, seed):
    """The names of the steps drawn, or None if they are illegal."""
    draw = python_random.Random(seed)
    program = draw.choice([centred, columns, transposed, stencil, extremes])
    shape = draw.choice([(3, 5, 7), (4, 6, 8), (2, 9, 11)])
    arguments, expected = unscheduled(program, shape)
    fusion, inputs, output, inner = built(program, shape)
    try:
        schedule(draw, inputs, output, inner, has_scratch=backend.name == "cpu")
        kernels = lowered_kernels(backend.fuse(fusion), *arguments)
    except FusionError:
        return None
    story = f"seed {seed}:\n{fusion}\n{fusion.schedule_text()}"
    np.testing.assert_array_equal(backend.fuse(fusion)(*arguments), expected, story)
    assert any(has_loops_of(kernel, output) for kernel in kernels), story
    return {step[0] for step in fusion.schedule}


@pytest.mark.long("hundreds of random cases")
def test_random_schedules(backend):
    accepted = [steps for seed in SEEDS if (steps := run(backend, seed)) is not None]
    assert len(accepted) > 0.6 * len(SEEDS)
    assert set().union(*accepted) == set(STEPS) - {"fuse_maps"}
