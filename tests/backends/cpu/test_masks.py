"""Masked and partial accesses touch their own elements and no other byte, on every processor.

The proofs end where LLVM starts, so these tests run its machine code, or else read it.
"""

import itertools
import operator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl import fuse
from fusedsl.backends.cpu.host import OLDER_CPUS, host
from fusedsl.backends.cpu.runtime import objects
from fusedsl.ir.dtypes import ALL, BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8
from tests.helpers.machine_code import functions_in, moves_in
from tests.helpers.masked_accesses import (
    LAYOUTS,
    Access,
    elements_of,
    faults_in,
    kernel_of,
    module_of,
)

RUN_ON = ["host", "x86-64-v4", "haswell", "sandybridge", "nehalem", "x86-64"]
NARROWING = [(I32, I16), (I32, I8), (I64, I32), (I16, I8), (F32, BF16), (F32, F16), (F64, F32)]
# Each size of element as it is, and each way in which a conversion can change that size.
PAIRS = [*NARROWING, (I64, I16), (I64, I8), (F32, BOOL), (U8, I32), (BF16, F32), (I32, I64)]
PAIRS += [(I8, I8), (F16, F16), (F32, F32), (F64, F64)]
FEW_PAIRS = [(I32, I8), (F32, BF16), (I64, I32), (F64, F64)]
SATURATING = [(I16, I8), (I32, I8), (I32, I16), (I64, I8), (I64, I16), (I64, I32)]


def edges(lanes):
    """The windows that leave one lane on or one off, in the whole vector or in a half of it."""
    half = (lanes + 1) // 2
    windows = [(0, 1), (0, half + 1), (0, lanes - 1), (half - 1, lanes), (lanes - 1, lanes)]
    return [window for window in dict.fromkeys(windows) if window[0] < window[1] <= lanes]


def masks(layout, pair, lanes, windows, **options):
    """With each of the constant `windows`, with one that LLVM folds, and with a computed one."""
    yield from (Access(layout, *pair, lanes, window, **options) for window in windows)
    yield Access(layout, *pair, lanes, (0, 1), is_folded=True, **options)
    yield Access(layout, *pair, lanes, None, **options)


def gated(pair, lanes, windows):
    """With masks of which LLVM knows some lanes to be off, and none to be on."""
    return (Access("run", *pair, lanes, window, is_gated=True) for window in windows)


def prefixes(lanes):
    return [(0, count) for count in range(1, lanes + 1)]


def each_kind(lanes):
    for pair in PAIRS:
        yield from masks("run", pair, lanes, edges(lanes))
    for pair in [(I32, I16), (I64, I32), (F64, F64)]:
        yield from masks("run", pair, 2 * lanes, edges(2 * lanes))
        yield from gated(pair, 2 * lanes, edges(2 * lanes))
    for layout in LAYOUTS[1:]:
        yield from masks(layout, (I32, I16), 4, [(0, 1), (0, 4)])
        yield from masks(layout, (I64, I32), 3, [(0, 3)])


def each_conversion(lanes):
    for pair in itertools.product(ALL, ALL):
        yield from masks("run", pair, lanes, [(0, 1), (0, lanes - 1), (lanes - 1, lanes)])
    for pair in SATURATING:
        yield from masks("run", pair, lanes, prefixes(lanes), saturates=True)


def each_count(lanes):
    for pair, own in itertools.product(PAIRS, [lanes, 2 * lanes]):
        suffixes = [(start, own) for start in range(1, own)] if own == lanes else []
        yield from masks("run", pair, own, prefixes(own) + suffixes)
        yield from gated(pair, own, edges(own))


def each_width(_):
    short = itertools.product(PAIRS, [1, 2, 3, 4, 6, 8])
    for pair, lanes in [*short, *itertools.product(FEW_PAIRS, [5, 12, 17, 33, 64])]:
        yield from masks("run", pair, lanes, dict.fromkeys([*edges(lanes), (0, lanes)]))


def each_layout(lanes):
    for layout, own in itertools.product(LAYOUTS[1:], [3, lanes]):
        has_many_vectors = layout.startswith(("square", "dealt"))
        for pair in FEW_PAIRS if has_many_vectors or own != lanes else PAIRS:
            if (layout, pair[1]) == ("blend", BOOL):
                continue  # it stores what it loads, and guard bytes are not booleans
            yield from masks(layout, pair, own, [(0, 1), (0, own - 1), (own - 1, own), (0, own)])


def check_on(name, accesses):
    cpu = host()
    if name != "host":
        if not OLDER_CPUS[name] <= cpu.features:
            pytest.skip(f"this machine cannot run code for {name}")
        cpu = replace(cpu, cpu_name=name, features=OLDER_CPUS[name])
    every = list(accesses(cpu.vector_bytes // 4))
    batches = (every[start : start + 200] for start in range(0, len(every), 200))
    faults = [fault for batch in batches for fault in faults_in(batch, cpu)]
    assert not faults, "\n".join([f"{len(faults)} of {len(every)} go wrong:", *faults[:20]])


@pytest.mark.parametrize("name", RUN_ON)
def test_each_kind_of_access_stays_between_guards(name):
    check_on(name, each_kind)


@pytest.mark.long("every access on every instruction set; a short form is above")
@pytest.mark.parametrize("accesses", [each_conversion, each_count, each_width, each_layout])
@pytest.mark.parametrize("name", RUN_ON)
def test_every_access_stays_between_guards(name, accesses):
    check_on(name, accesses)


V4, NEON = OLDER_CPUS["x86-64-v4"], frozenset({"fp-armv8", "neon"})
READ_FOR = {  # the triple, and the features
    "haswell": ("x86_64-linux-gnu", OLDER_CPUS["haswell"]),
    "skylake-avx512": ("x86_64-linux-gnu", V4),
    "sapphirerapids": ("x86_64-linux-gnu", V4 | {"avx512bf16", "avx512fp16", "avx512vbmi"}),
    "znver4": ("x86_64-linux-gnu", V4 | {"avx512bf16", "avx512vbmi"}),
    "neoverse-n1": ("aarch64-linux-gnu", NEON | {"fullfp16"}),
    "neoverse-v1": ("aarch64-linux-gnu", NEON | {"bf16", "fullfp16", "sve"}),
}


def has_right_widths(moves, access, is_store):
    """Whether masked moves have elements of the buffer's size, and plain ones just the lanes on.

    A plain load may be narrower, since a truncation does not need an element's high bytes.
    """
    itemsize = (access.result if is_store else access.source).itemsize
    fits = operator.eq if is_store else operator.le
    if any(move.is_masked for move in moves):
        return all(move.nbytes == itemsize for move in moves)
    if not access.window:  # a branch for each lane
        return len(moves) > 1 and all(fits(move.nbytes, itemsize) for move in moves)
    _, is_on = elements_of(access.layout, access.lanes, access.window)
    has_moves = bool(moves) == is_on.any()
    return has_moves and fits(sum(move.nbytes for move in moves), is_on.sum() * itemsize)


def check_widths_for(name, pairs, layouts, registers):
    triple, features = READ_FOR[name]
    cpu = replace(host(), triple=triple, cpu_name=name, features=features)
    lanes = registers * cpu.vector_bytes // 4
    cases = [
        (access, is_store)
        for layout, pair in itertools.product(layouts, pairs)
        for access in masks(layout, pair, lanes, [(0, 1), (0, lanes // 2 + 1), (lanes - 1, lanes)])
        for is_store in (False, True)
    ]
    kernels = [kernel_of(access, not is_store, is_store) for access, is_store in cases]
    functions = functions_in(objects.assembly_of("masks", module_of(kernels, cpu, "body"), cpu))
    faults = []
    for number, (access, is_store) in enumerate(cases):
        moves = [m for m in moves_in(functions[f"k{number}.body"], cpu) if m.is_store == is_store]
        if not has_right_widths(moves, access, is_store):
            faults.append(f"{access}: {[move.instruction for move in moves]}")
    assert not faults, "\n".join([f"{len(faults)} of {len(cases)} go wrong:", *faults[:20]])


@pytest.mark.parametrize("name", READ_FOR)
def test_machine_code_stores_narrow_elements_at_their_own_width(name):
    check_widths_for(name, NARROWING, ["run"], 1)


@pytest.mark.long("every access on every instruction set; a short form is above")
@pytest.mark.parametrize("name", READ_FOR)
def test_machine_code_moves_all_elements_at_their_own_width(name):
    check_widths_for(name, itertools.product(ALL, ALL), ["run"], 1)
    check_widths_for(name, PAIRS, ["run"], 2)
    check_widths_for(name, PAIRS, ["holes", "strided"], 1)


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
