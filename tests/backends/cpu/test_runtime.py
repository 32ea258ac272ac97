"""The CPU runtime, driven by small hand-written programs."""

import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from fusedsl import fuse
from fusedsl.backends.cpu import host as host_module
from fusedsl.backends.cpu import scratch
from fusedsl.backends.cpu.codegen.emitter import emit
from fusedsl.backends.cpu.exclusive import exclusive
from fusedsl.backends.cpu.host import host
from fusedsl.backends.cpu.runtime import calls, ffi, linking, objects
from fusedsl.backends.cpu.runtime.calls import NativeKernel, launch, target_name
from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import F32
from fusedsl.ir.index import Index, Var
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import Buffer, Kernel, Memory
from tests.helpers import built_fusions
from tests.helpers.processes import finish, start
from tests.helpers.stress import memory_maps

VECTOR = "<16 x float>"


def kernel_of(body, *, buffers=2, programs=1, scratch_bytes=0, streamed=(), declarations=""):
    """A kernel whose `body` finds its buffers in %b0, %b1 and so on."""
    pointers = "\n".join(
        f"%b{i}.at = getelementptr ptr, ptr %buffers, i64 {i}\n%b{i} = load ptr, ptr %b{i}.at"
        for i in range(buffers)
    )
    ir = f"""{declarations}
define internal void @program(ptr noalias %buffers, ptr noalias %scratch, i64 %id) {{
entry:
  {pointers}
  {body}
  ret void
}}"""
    return NativeKernel("fusedsl_test", ir, programs, scratch_bytes, streamed)


def row_map(compute, rows, *, stream=False, declarations=""):
    """Each program computes a row %y of 16 floats from a row %x."""
    body = f"""
  %from = getelementptr {VECTOR}, ptr %b0, i64 %id
  %to = getelementptr {VECTOR}, ptr %b1, i64 %id
  %x = load {VECTOR}, ptr %from, align 4
  {compute}
  store {VECTOR} %y, ptr %to, {"align 64, !nontemporal !{i32 1}" if stream else "align 4"}"""
    streamed = (0,) if stream else ()
    return kernel_of(body, programs=rows, streamed=streamed, declarations=declarations)


def increment(rows, stream=False):
    return row_map(f"%y = fadd {VECTOR} %x, splat (float 1.0)", rows, stream=stream)


def apply(kernel, x, **options):
    return launch(kernel, [x], [jax.ShapeDtypeStruct(x.shape, x.dtype)], **options)[0]


def rows_of(count):
    return jnp.arange(16 * count, dtype=jnp.float32).reshape(count, 16)


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def pretend_cpu(monkeypatch):
    def pretend(name):
        monkeypatch.setenv("FUSEDSL_CPU", name)
        host.cache_clear()

    yield pretend
    host.cache_clear()


def header_complaints(offsets, constants):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler to read the header")
    facts = [f"XLA_FFI_{name} == {value}" for name, value in constants.items()]
    for path, offset in offsets.items():
        record, field = path.split(".", 1)
        facts.append(f"offsetof(struct XLA_FFI_{record}, {field}) == {offset}")
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(
        f'_Static_assert({fact}, "{fact}");\n' for fact in facts
    )
    command = ["cc", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-x", "c", "-"]
    checked = subprocess.run(command, input=source, text=True, capture_output=True)
    return checked.stderr if checked.returncode else None


def test_offsets_and_constants_match_the_header():
    assert header_complaints(ffi.OFFSETS, ffi.CONSTANTS) is None


def test_handlers_declare_the_version_of_the_installed_header():
    major, minor = ffi.declared_version()
    assert header_complaints({}, {"API_MAJOR": major, "API_MINOR": minor}) is None, (
        "if the other tests here pass, add this jaxlib's version to CHECKED_VERSIONS"
    )
    assert f"store i32 {minor}, ptr %metadata.api_version.minor_version" in ffi.entry_point()


@pytest.mark.parametrize(
    ("installed", "declared"),
    [((0, 4), (0, 4)), ((0, 99), ffi.CHECKED_VERSIONS[-1]), (None, ffi.CHECKED_VERSIONS[0])],
)
def test_only_a_checked_version_is_declared(installed, declared, monkeypatch):
    monkeypatch.setattr(ffi, "header_version", lambda: installed)
    assert ffi.declared_version() == declared


@pytest.mark.parametrize("text", [None, "#define XLA_FFI_API_MAJOR 0"])
def test_a_header_that_is_missing_or_names_no_version(text, tmp_path, monkeypatch):
    if text:
        (tmp_path / "xla/ffi/api").mkdir(parents=True)
        (tmp_path / "xla/ffi/api/c_api.h").write_text(text)
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    assert ffi.header_version.__wrapped__() is None


WITH_ANOTHER_HEADER = """
import jax, numpy as np
from fusedsl import FusionError, explain, fuse
from fusedsl.backends.cpu.runtime import ffi
ffi.CHECKED_VERSIONS, ffi.header_version = [{checked}], lambda: {installed}
x = np.linspace(-1, 1, 1 << 16, dtype="float32").reshape(256, 256)
np.testing.assert_allclose(fuse(jax.nn.softmax)(x), jax.nn.softmax(x), rtol=1e-5)
try:
    print(len(explain(fuse(jax.nn.softmax, strict=True), x).kernels), "kernel")
except FusionError as error:
    print(error)
"""


@pytest.mark.sweep("XLA refuses")
@pytest.mark.parametrize(
    ("checked", "installed", "outcome"),
    [
        ((0, 3), (0, 99), "1 kernel"),
        ((0, 98), (0, 99), "has version 0.99 of XLA's foreign function interface"),
        ((0, 3), (1, 0), "does not serve version 0.3"),
    ],
    ids=["XLA accepts", "XLA refuses", "another major version"],
)
def test_a_header_that_is_not_checked_gets_kernels_or_a_reason(checked, installed, outcome):
    script = WITH_ANOTHER_HEADER.format(checked=checked, installed=installed)
    assert outcome in finish(start("-c", script))[0]


def test_the_header_tells_a_wrong_offset_and_a_wrong_constant():
    assert "Buffer, data) == 32" in header_complaints(ffi.OFFSETS | {"Buffer.data": 32}, {})
    assert "Metadata == 2" in header_complaints({}, ffi.CONSTANTS | {"Extension_Metadata": 2})


@pytest.mark.parametrize("programs", [0, 1, 2, 3, 1000])
def test_each_program_runs_once_on_an_aliased_buffer(programs):
    count = "%at = getelementptr i32, ptr %b1, i64 %id\natomicrmw add ptr %at, i32 1 monotonic"
    before = jnp.full(1001, 5, jnp.int32)
    after = apply(kernel_of(count, programs=programs), before, aliases={0: 0})
    np.testing.assert_array_equal(after, 5 + (np.arange(1001) < programs))
    np.testing.assert_array_equal(before, 5)


def test_no_operands_and_several_results():
    kernel = kernel_of("store i32 7, ptr %b0\nstore float 2.0, ptr %b2", buffers=3)
    shapes = [((), jnp.int32), ((0, 3), jnp.int32), ((1,), jnp.float32)]
    results = launch(kernel, [], [jax.ShapeDtypeStruct(*shape) for shape in shapes])
    assert [result.tolist() for result in results] == [7, [], [2.0]]


@pytest.mark.parametrize("scratch_bytes", [100, 64 << 10, (1 << 20) + 4, 5 << 20])
def test_scratch_is_aligned_and_private(scratch_bytes):
    # Each program marks all of its scratch, and reports what it then finds at both ends.
    body = f"""
  %mark = trunc i64 %id to i8
  call void @llvm.memset(ptr %scratch, i8 %mark, i64 {scratch_bytes}, i1 true)
  %end = getelementptr i8, ptr %scratch, i64 {scratch_bytes - 1}
  %first = load volatile i8, ptr %scratch
  %last = load volatile i8, ptr %end
  %address = ptrtoint ptr %scratch to i8
  %excess = urem i8 %address, 64
  %v0 = insertelement <4 x i8> zeroinitializer, i8 %first, i64 0
  %v1 = insertelement <4 x i8> %v0, i8 %last, i64 1
  %v2 = insertelement <4 x i8> %v1, i8 %excess, i64 2
  %to = getelementptr <4 x i8>, ptr %b0, i64 %id
  store <4 x i8> %v2, ptr %to"""
    kernel = kernel_of(body, buffers=1, programs=100, scratch_bytes=scratch_bytes)
    (found,) = launch(kernel, [], [jax.ShapeDtypeStruct((100, 4), jnp.uint8)])
    assert found.tolist() == [[i, i, 0, 0] for i in range(100)]


def test_large_scratch_shows_in_the_memory_analysis():
    kernel = replace(increment(1), scratch_bytes=32 << 20)
    compiled = jax.jit(lambda x: apply(kernel, x)).lower(rows_of(1)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes >= 32 << 20


def test_scratch_beyond_any_machine_is_refused():
    with pytest.raises(FusionError, match="for each thread, and the limit is"):
        apply(replace(increment(2), scratch_bytes=1 << 62), rows_of(2))


def test_a_failed_allocation_is_an_error(monkeypatch):
    monkeypatch.setattr(calls, "MOST_SCRATCH_BYTES", 1 << 60)
    monkeypatch.setattr(calls, "HEAP_SCRATCH_BYTES", 1 << 60)
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of memory"):
        apply(replace(increment(2), scratch_bytes=1 << 60), rows_of(2)).block_until_ready()


def test_streamed_results_are_aligned_inside_loops_and_under_donation():
    def step(carry, _):
        odd, x = carry  # the odd-sized neighbour would misalign a tightly packed buffer
        x = apply(increment(3, stream=True), x, aliases={0: 0})
        return (odd + 1, x), apply(increment(3, stream=True), x)

    run = jax.jit(lambda *carry: jax.lax.scan(step, carry, length=5), donate_argnums=(0, 1))
    (_, x), history = run(jnp.zeros(3, jnp.int8), rows_of(3))
    np.testing.assert_array_equal(x, rows_of(3) + 5)
    np.testing.assert_array_equal(history[2], rows_of(3) + 4)


@pytest.mark.parametrize("offset", [0, 4, 16, 32])
def test_streaming_over_a_donated_numpy_array(offset):
    memory = np.zeros(4096 * 64 + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    x = jax.device_put(memory[start : start + 4096 * 64].view(np.float32))
    run = jax.jit(lambda x: apply(increment(4096, True), x, aliases={0: 0}), donate_argnums=0)
    np.testing.assert_array_equal(run(x), 1)


def test_streaming_a_missing_result_is_refused():
    with pytest.raises(FusionError, match="streams"):
        apply(replace(increment(1), streamed=(1,)), rows_of(1))


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
def test_large_results_ask_for_huge_pages():
    result = apply(increment(1 << 16, stream=True), rows_of(1 << 16))
    np.testing.assert_array_equal(result, rows_of(1 << 16) + 1)
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    address = result.unsafe_buffer_pointer()
    (flags,) = [flags for low, high, flags in mappings if int(low, 16) <= address < int(high, 16)]
    assert "hg" in flags.split()


def test_helpers_that_start_after_the_call_has_returned():
    # Two tiny programs are over long before a helper wakes.
    run = jax.jit(lambda x: jax.lax.fori_loop(0, 20_000, lambda _, x: apply(increment(2), x), x))
    np.testing.assert_array_equal(run(rows_of(2)), rows_of(2) + 20_000)


def test_compiling_and_calling_from_several_threads():
    def count_up(thread):
        rows = 501 + thread % 2
        run = jax.jit(lambda x: apply(increment(rows, stream=True), x))
        x = jax.device_put(rows_of(rows), jax.devices("cpu")[0])
        for _ in range(200):
            x = run(x)
        return np.array_equal(x, rows_of(rows) + 200)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(count_up, range(4)))


@pytest.mark.skipif(not host().is_x86, reason="reads x86's control register")
@pytest.mark.parametrize("programs", [1, 4000], ids=["on the caller's thread", "on the pool's"])
def test_every_thread_flushes_subnormals_and_rounds_to_nearest(programs):
    # XLA sets that mode. If it did not, bits would depend on which thread ran a program.
    body = f"""
  call void @llvm.memset(ptr %scratch, i8 0, i64 {64 << 10}, i1 true)  ; time for helpers to come
  %to = getelementptr i32, ptr %b0, i64 %id
  call void @llvm.x86.sse.stmxcsr(ptr %to)"""
    kernel = kernel_of(body, buffers=1, programs=programs, scratch_bytes=64 << 10)
    (modes,) = launch(kernel, [], [jax.ShapeDtypeStruct((programs,), jnp.uint32)])
    flags = 0x3F  # of exceptions that have happened
    assert set(np.asarray(modes) | flags) == {0x9FFF}


def test_an_operand_that_is_overwritten_is_not_also_another_operand():
    # Kernels promise LLVM that what they write overlaps nothing else.
    body = """
  %same = icmp eq ptr %b1, %b2
  %answer = uitofp i1 %same to float
  store float %answer, ptr %b2"""

    def overlap(x):
        return launch(kernel_of(body, buffers=3), [x, x.ravel()], [x], aliases={0: 0})[0]

    in_a_loop = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: overlap(x), x))
    for run in (jax.jit(lambda x: overlap(x + 1)), jax.jit(overlap, donate_argnums=0), in_a_loop):
        assert run(rows_of(2) + 5)[0, 0] == 0


def test_operands_and_results_are_row_major_whatever_is_around_them():
    run = jax.jit(lambda x: apply(increment(16), x.T).T.ravel())
    by_columns = Format(Layout((1, 0)), rows_of(16).sharding)
    for x in (rows_of(16), jax.device_put(rows_of(16), by_columns)):
        np.testing.assert_array_equal(run(x), rows_of(16).ravel() + 1)


def test_the_addresses_of_many_operands_are_not_on_the_stack():
    def is_on_stack(operands):
        body = f"""
  %local = alloca i8
  %here = ptrtoint ptr %local to i64
  %table = ptrtoint ptr %buffers to i64
  %gap = sub i64 %table, %here
  %near = icmp ult i64 %gap, {1 << 16}
  %answer = zext i1 %near to i8
  %at = getelementptr ptr, ptr %buffers, i64 {operands}
  %result = load ptr, ptr %at
  store i8 %answer, ptr %result"""
        kernel, answer = kernel_of(body, buffers=0), jax.ShapeDtypeStruct((), jnp.bool_)
        return bool(jax.jit(lambda x: launch(kernel, [x] * operands, [answer]))(1.0)[0])

    assert (is_on_stack(3), is_on_stack(2000)) == (True, False)


def staging(buffers, elements):
    """A kernel that passes its input through so many private buffers, all in use at once."""
    source, result = (Buffer(name, F32, (elements,)) for name in "xy")
    builder, place = Builder(), Var("i", elements)
    held = [builder.allocate("held", F32, [elements], Memory.STAGED) for _ in range(buffers)]
    for origin, destination in pairwise([source, *held, result]):
        with builder.loop(place):
            value = builder.load(origin, elements - 1 - Index.of(place))
            builder.store(destination, Index.of(place), value)
    return Kernel((source,), (result,), (), builder.finish())


def test_small_buffers_take_only_so_much_of_the_stack():
    homes = scratch.homes_of(staging(1000, 128))
    assert sum(buffer.nbytes for buffer in homes.stack) == scratch.MOST_SMALL_BYTES
    assert len(homes.stack) + len(homes.scratch) == 1000


def test_small_buffers_work_in_scratch_too(monkeypatch):
    monkeypatch.setattr(scratch, "MOST_SMALL_BYTES", 1024)
    kernel, x = emit(staging(6, 128), "fusedsl_test", host()), rows_of(8).ravel()
    assert kernel.scratch_bytes == 1024
    np.testing.assert_array_equal(apply(kernel, x), x[::-1])


@pytest.mark.skipif(not host().is_x86, reason="frames are measured on x86 only")
def test_a_kernel_that_spills_too_much_is_refused(monkeypatch):
    def unrolled(times):  # all loads come before all stores
        fusion = built_fusions.built(lambda ops, x: x + 1, rows_of(256).ravel())
        fusion.outputs[0].split(0, 16).split(0, times)
        fusion.outputs[0].parallelize(1, "unroll").parallelize(2, "vectorize")
        return fuse(fusion, strict=True)(rows_of(256).ravel())

    monkeypatch.setattr(objects, "MOST_FRAME_BYTES", 1024)
    np.testing.assert_array_equal(unrolled(4), rows_of(256).ravel() + 1)
    with pytest.raises(FusionError, match="1 KiB or more of a thread's stack"):
        unrolled(128)


@pytest.mark.skipif(not host().is_linux, reason="reads /proc")
def test_kernels_share_their_memory_maps():
    calls._register(increment(1))
    before = memory_maps()
    for rows in range(9000, 9030):
        calls._register(row_map(f"%y = call {VECTOR} @llvm.tan({VECTOR} %x)", rows))
    assert memory_maps() - before < 30


def test_an_interrupt_waits_until_llvm_is_done():
    done = []
    with pytest.raises(KeyboardInterrupt), exclusive():
        signal.raise_signal(signal.SIGINT)
        done.append(True)
    assert done and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_module_is_freed_before_its_context(monkeypatch):
    freed = []
    for kind in (llvm.ModuleRef, llvm.ContextRef):

        def dispose(self, real=kind._dispose):
            freed.append(type(self))
            real(self)

        monkeypatch.setattr(kind, "_dispose", dispose)
    with pytest.raises(FusionError, match="dominate") as kept:  # its traceback holds both
        apply(kernel_of("%a = add i32 %b, 1\n%b = add i32 %a, 1"), rows_of(1))
    assert kept and freed == [llvm.ModuleRef, llvm.ContextRef]


def test_equal_code_is_compiled_once_and_keeps_each_name():
    first = increment(77)
    second = replace(first, name="fusedsl_other")
    apply(first, rows_of(77))
    loaded = len(linking._handlers)
    compiled = jax.jit(lambda x: apply(second, x)).lower(rows_of(77)).compile()
    assert len(linking._handlers) == loaded
    assert target_name(second).startswith("fusedsl_other_")
    assert target_name(second) in compiled.as_text()
    assert target_name(first) != target_name(replace(first, programs=76))
    np.testing.assert_array_equal(compiled(rows_of(77)), rows_of(77) + 1)


def test_an_undefined_symbol_is_an_error_every_time():
    kernel = kernel_of("call void @nowhere()", declarations="declare void @nowhere()")
    for _ in range(2):
        with pytest.raises(FusionError, match="lacks"):
            apply(kernel, rows_of(1))
    assert target_name(kernel) not in linking.TARGETS


def test_invalid_ir_is_an_error():
    with pytest.raises(FusionError, match="not valid LLVM IR"):
        apply(kernel_of("nonsense"), rows_of(1))


def test_a_product_is_rounded_before_it_is_added():
    kernel = row_map(f"%p = fmul {VECTOR} %x, %x\n%y = fadd {VECTOR} %p, splat (float -1.0)", 1)
    x = np.full((1, 16), 1 + 2**-12, np.float32)
    np.testing.assert_array_equal(apply(kernel, jnp.asarray(x)), x * x - 1)


@pytest.mark.skipif(not host().is_x86, reason="names x86 registers")
def test_vectors_use_the_widest_registers():
    register = {16: "xmm", 32: "ymm", 64: "zmm"}[host().vector_bytes]
    code = objects.assembly_of("test", calls.source_of(increment(1)), host())
    assert re.search(rf"addps.*%{register}", code)


@pytest.mark.parametrize("name", host_module.OLDER_CPUS)
def test_code_for_an_older_cpu(pretend_cpu, name):
    features = host_module.OLDER_CPUS[name]
    if not all(host_module.detected_features().get(feature) for feature in features):
        pytest.skip(f"this machine cannot run {name}")
    pretend_cpu(name)
    code = objects.assembly_of("test", calls.source_of(increment(2, stream=True)), host())
    assert (host().cpu_name, host().features) == (name, features)
    assert ("zmm" in code) == (host().vector_bytes == 64)
    assert ("ymm" in code or "zmm" in code) == ("avx" in features)
    np.testing.assert_array_equal(apply(increment(2, stream=True), rows_of(2)), rows_of(2) + 1)


def test_an_unknown_cpu_is_refused(pretend_cpu):
    pretend_cpu("pentium9")
    with pytest.raises(FusionError, match=r"haswell.*'pentium9'"):
        host()


def test_a_cpu_that_this_machine_cannot_run_is_refused(pretend_cpu, monkeypatch):
    monkeypatch.setattr(host_module, "detected_features", lambda: {"sse2": True, "avx2": False})
    pretend_cpu("haswell")
    with pytest.raises(FusionError, match=r"lacks.*avx2"):
        host()
