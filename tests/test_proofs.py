"""The proofs of bounds and of no races: they pass real kernels, and catch faults planted there."""

import copy
from dataclasses import replace

import jax.numpy as jnp
import pytest

from checking import shaped
from fusedsl.backends import registry
from fusedsl.ir.dtypes import F32, I32
from fusedsl.ir.index import Index, Var
from fusedsl.ir.predicate import ALWAYS
from fusedsl.kernel import nodes
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import Buffer, Kernel, Memory, TileVar
from fusedsl.kernel.proofs import UnsafeKernelError, prove


@pytest.fixture
def kernel_of(backend, small_machine, monkeypatch):
    def kernel_of(fn, *args):
        kernels = []
        monkeypatch.setenv("FUSEDSL_PROVE", "1")
        monkeypatch.setattr(registry, "prove", lambda kernel, name: kernels.append(kernel))
        backend.explain(fn, *args)
        [kernel] = copy.deepcopy(kernels)  # the compiler keeps the original for later
        prove(kernel, "sound")
        return kernel

    return kernel_of


def planted(kernel, kind, change):
    """`kernel`, with the fields that `change` gives for each global access of that kind."""
    for access in nodes.walk(kernel.body):
        if isinstance(access, kind) and access.buffer.memory is Memory.GLOBAL:
            vars(access).update(change(access))  # in place, since later statements refer to it
    return kernel


@pytest.mark.parametrize(("kind", "verb"), [(nodes.Load, "load of"), (nodes.Store, "store to")])
def test_a_missing_mask_is_caught(kernel_of, kind, verb):
    kernel = kernel_of(jnp.exp, shaped((10007,)))
    with pytest.raises(UnsafeKernelError, match=f"{verb} .* may lie outside its 10007 elements"):
        prove(planted(kernel, kind, lambda _: {"predicate": ALWAYS}), "unmasked")


def test_a_store_that_overlaps_the_next_programs_is_caught(kernel_of):
    kernel = kernel_of(jnp.exp, shaped((16384,)))
    [program] = kernel.grid
    closer = planted(kernel, nodes.Store, lambda s: {"offset": s.offset - Index.of(program)})
    with pytest.raises(UnsafeKernelError, match=r"^overlapping: the store to [^;]* may meet"):
        prove(closer, "overlapping")


def test_an_index_from_data_that_is_not_clamped_is_caught(kernel_of):
    kernel = kernel_of(
        lambda x, i: x.at[i].get(mode="clip"), shaped((100,)), shaped((64,), "int32")
    )
    for value in nodes.walk(kernel.body):
        if isinstance(value, nodes.Compute) and value.operation == "min":
            vars(value).update(operation="max")
    with pytest.raises(UnsafeKernelError, match=r"comes from data, and is not clamped"):
        prove(kernel, "unclamped")


PROGRAM, LANE = Var("p", 4), TileVar.at(0, 8)
PLACE = Index.of(PROGRAM) * 8 + Index.of(LANE)
SOURCE, RESULT = Buffer("x", F32, (32,)), Buffer("y", F32, (64,))


def copying(*moves):
    builder = Builder()
    for source, origin, destination in moves:
        builder.store(RESULT, destination, builder.load(source, origin))
    return Kernel((SOURCE,), (RESULT,), (PROGRAM,), builder.finish())


def test_stores_that_interleave_do_not_race():
    interleaved = copying((SOURCE, PLACE, PLACE * 2), (SOURCE, PLACE, PLACE * 2 + 1))
    prove(interleaved, "interleaved")
    with pytest.raises(UnsafeKernelError, match="may meet itself"):
        prove(replace(interleaved, grid=(PROGRAM, Var("again", 2))), "repeated")


@pytest.mark.parametrize(
    "moves",
    [
        [(SOURCE, PLACE, PLACE), (SOURCE, PLACE, PLACE + 31)],
        [(SOURCE, PLACE, PLACE // 2)],
        [(RESULT, PLACE + 1, PLACE)],
    ],
    ids=["two stores", "two lanes", "a load and a store"],
)
def test_races_are_caught(moves):
    with pytest.raises(UnsafeKernelError, match="may meet"):
        prove(copying(*moves), "racing")


def test_a_start_from_data_must_be_the_same_for_all_programs():
    starts = Buffer("starts", I32, (4,))

    def shifted(where):
        builder = Builder()
        start = builder.compute("max", builder.load(starts, where), builder.constant(0, I32))
        start = builder.compute("min", start, builder.constant(31, I32))
        builder.store(RESULT, PLACE + builder.as_index(start, 32), builder.load(SOURCE, PLACE))
        return Kernel((SOURCE, starts), (RESULT,), (PROGRAM,), builder.finish())

    prove(shifted(Index()), "alike")
    with pytest.raises(UnsafeKernelError, match="may meet"):
        prove(shifted(Index.of(PROGRAM)), "each its own")
