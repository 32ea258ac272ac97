"""Every way in which a mask can cut a vector, between guard pages. A stray access is a crash."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl import fuse
from fusedsl.backends.cpu.emitter import emit
from fusedsl.backends.cpu.host import OLDER_CPUS, host
from fusedsl.ir.index import Index, Var
from fusedsl.ir.predicate import Predicate
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import Buffer, Kernel, TileVar
from fuzz import guarded
from fuzz.cases import Case
from fuzz.machines import machine_of


def partial_copies(dtype, lanes, stride):
    """Each copies the first or last few lanes. The second program lies wholly past the end."""
    builder, program = Builder(), Var("p", 2)
    lane, sources, results = Index.of(TileVar.at(0, lanes, is_vector=True)), [], []
    for count, is_last in itertools.product(range(1, lanes), [False, True]):
        sources.append(Buffer(f"x{len(sources)}", dtype, (stride * (count - 1) + 1,)))
        results.append(Buffer(f"y{len(results)}", dtype, (count,)))
        place = lane - is_last * (lanes - count)
        inside = Predicate.within(place, count) & Predicate.within(Index.of(program), 1)
        place += Index.of(program) * lanes
        builder.store(results[-1], place, builder.load(sources[-1], place * stride, inside), inside)
    return Kernel(tuple(sources), tuple(results), (program,), builder.finish())


def check(cpu, dtype, lanes, stride):
    if cpu and not OLDER_CPUS[cpu] <= host().features:
        pytest.skip(f"this machine cannot run code for {cpu}")
    kernel = partial_copies(np.dtype(dtype), lanes, stride)
    arrays = [np.arange(1, x.size + 1).astype(dtype) for x in kernel.inputs]
    shapes = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in kernel.outputs]
    with machine_of(Case([], [], [], machine={"cpu": cpu})):
        results = guarded.launch(emit(kernel, "fusedsl_test", host()), arrays, shapes)
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(result, array[::stride])


@pytest.mark.parametrize(("dtype", "lanes"), [("float64", 8), ("int32", 16)])
def test_a_load_of_two_registers_with_one_wholly_off(dtype, lanes, cpu, x64):
    check("haswell", dtype, lanes, 1)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("lanes", [2, 3, 4, 6, 8, 12, 16, 32])
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("name", [None, "haswell", "sandybridge"])
def test_idle_lanes_touch_nothing(name, dtype, lanes, stride, cpu, x64):
    check(name, dtype, lanes, stride)


@pytest.mark.parametrize("width", [17, 65, 257])
@pytest.mark.parametrize("narrow", ["bfloat16", "int8", "int16"])
def test_the_last_element_of_a_row_is_stored_at_its_own_width(width, narrow, cpu):
    def function(x):
        y = x * 3 + 1
        return y.astype(narrow), (y * y).max(0)

    x = jnp.full((1024, width), 5, "float32" if narrow == "bfloat16" else "int32")
    np.testing.assert_array_equal(jax.jit(fuse(function, strict=True))(x)[0], function(x)[0])


def test_threads_that_share_a_bfloat16_softmax_leave_each_others_rows_alone(cpu):
    softmax = jax.jit(fuse(jax.nn.softmax, strict=True))
    x = jnp.asarray(np.random.default_rng(0).standard_normal((1024, 577)), "bfloat16")
    assert not any((softmax(x) == 0).any() for _ in range(500))
