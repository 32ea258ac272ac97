"""Kernels that read what they write keep their meaning, and no pass drops a statement."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from fusedsl.backends.cpu.codegen.emitter import emit
from fusedsl.backends.cpu.host import host
from fusedsl.backends.cpu.passes.microkernel import lower_matmul_tiles
from fusedsl.backends.cpu.passes.nontemporal import mark_nontemporal_stores
from fusedsl.backends.cpu.passes.partition_loops import partition_loops
from fusedsl.backends.cpu.passes.prefetch import prefetch_next_row, prefetch_streams
from fusedsl.backends.cpu.runtime.calls import launch
from fusedsl.errors import InternalError
from fusedsl.ir.dtypes import I32
from fusedsl.ir.index import Index, Predicate, Var
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import (
    Buffer,
    ForLoop,
    IndexValue,
    Kernel,
    Load,
    Memory,
    Statement,
    TileVar,
    walk,
)
from fusedsl.machine.facts import cpu_target
from tests.helpers.kernels import lowered_kernels

TARGET = cpu_target(2, 64, 1 << 20)
SOURCE, RESULT = Buffer("x", I32, (4,), is_read_only=True), Buffer("y", I32, (4,))
X, TURN = np.array([1, 20, 300, 4000], np.int32), Var("t", 10)
PLACE = Index.of(TileVar.at(0, 4))
PASSES = {
    "none": lambda kernel: kernel,
    "partition_loops": lambda kernel: partition_loops(kernel, TARGET),
    "blocking": lambda kernel: lower_matmul_tiles(with_a_large_tile(kernel), TARGET),
}


def with_a_large_tile(kernel):
    """Only such a kernel is rewritten by `lower_matmul_tiles`. Nothing uses this value."""
    return replace(kernel, body=[IndexValue(I32, Index.of(TileVar.at(0, 512))), *kernel.body])


def kernel_of(builder):
    # Only a kernel with a mask is rewritten by `partition_loops`. This store changes nothing.
    with builder.loop(last := Var("last", 2)):
        again = builder.load(RESULT, PLACE)
        builder.store(RESULT, PLACE, again, Predicate.within(Index.of(last), 1))
    return Kernel((SOURCE,), (RESULT,), (), builder.finish())


def result_of(kernel):
    native = emit(kernel, "fusedsl_test", host())
    return launch(native, [X], [jax.ShapeDtypeStruct(RESULT.shape, I32)])[0]


def add_source(builder, total):
    value = builder.compute("add", builder.load(total, PLACE), builder.load(SOURCE, PLACE))
    builder.store(total, PLACE, value)


def carried_by_a_loop(builder, total):
    with builder.loop(TURN):
        add_source(builder, total)
    return builder.load(total, PLACE), 11 * X


def updated_twice(builder, total):
    add_source(builder, total)
    add_source(builder, total)
    return builder.load(total, PLACE), 3 * X


def read_before_and_after_a_loop(builder, total):
    before = builder.load(total, PLACE)
    after, _ = carried_by_a_loop(builder, total)
    return builder.compute("sub", after, before), 10 * X


def read_only_inside_a_loop(builder, total):
    seen = builder.allocate("seen", I32, [4], Memory.ACCUMULATOR)
    with builder.loop(TURN):
        builder.store(seen, PLACE, builder.load(total, PLACE))
        add_source(builder, total)
    return builder.load(seen, PLACE), 10 * X


def asked_to_leave_a_loop_that_has_stored(builder, total):
    seen = builder.allocate("seen", I32, [4], Memory.ACCUMULATOR)
    with builder.loop(TURN):
        add_source(builder, total)
        builder.store(seen, PLACE, builder.load(total, PLACE, written_at=0))
    return builder.load(seen, PLACE), 11 * X


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("memory", [Memory.GLOBAL, Memory.STAGED, Memory.ACCUMULATOR])
@pytest.mark.parametrize(
    "program",
    [
        carried_by_a_loop,
        updated_twice,
        read_before_and_after_a_loop,
        read_only_inside_a_loop,
        asked_to_leave_a_loop_that_has_stored,
    ],
)
def test_a_load_sees_every_store_before_it(program, memory, name, cpu):
    builder = Builder()
    total = RESULT if memory is Memory.GLOBAL else builder.allocate("total", I32, [4], memory)
    builder.store(total, PLACE, builder.load(SOURCE, PLACE))
    value, expected = program(builder, total)
    builder.store(RESULT, PLACE, value)
    np.testing.assert_array_equal(result_of(PASSES[name](kernel_of(builder))), expected)


def test_loads_of_a_read_only_buffer_leave_loops_and_merge():
    builder = Builder()
    with builder.loop(TURN):
        add_source(builder, RESULT)
        add_source(builder, RESULT)
    body = builder.finish()
    loads = [s for s in walk(body) if isinstance(s, Load) and s.buffer is SOURCE]
    assert len(loads) == 1 and loads[0] in body


def test_the_inputs_of_a_lowered_kernel_are_read_only_and_its_outputs_are_not(cpu):
    [kernel] = lowered_kernels(cpu.fuse(lambda x, y: x * y + 1), X, X)
    assert [x.is_read_only for x in (*kernel.inputs, *kernel.outputs)] == [True, True, False]


def test_a_store_that_a_moved_load_would_miss_is_refused():
    builder = Builder()
    with pytest.raises(InternalError, match="x is stored to"):
        builder.store(SOURCE, PLACE, builder.constant(0, I32))
    with builder.loop(TURN), pytest.raises(InternalError, match="y is stored to"):
        builder.store(RESULT, PLACE, builder.load(RESULT, PLACE, written_at=0))


class Novel(Statement):
    pass


def with_a_novel_statement():
    kernel = kernel_of(Builder())
    next(s for s in kernel.body if isinstance(s, ForLoop)).body.append(Novel())
    return kernel


@pytest.mark.parametrize("translate", [PASSES["partition_loops"], PASSES["blocking"], result_of])
def test_a_pass_that_writes_a_kernel_anew_refuses_a_statement_that_it_does_not_know(translate):
    with pytest.raises(NotImplementedError, match="Novel"):
        translate(with_a_novel_statement())


@pytest.mark.parametrize("annotate", [prefetch_next_row, mark_nontemporal_stores, prefetch_streams])
def test_the_other_passes_keep_such_a_statement(annotate):
    eager = replace(TARGET, streaming_bytes=1, fast_memory=1)
    assert Novel in map(type, walk(annotate(with_a_novel_statement(), eager).body))
