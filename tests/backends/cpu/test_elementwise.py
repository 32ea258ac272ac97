"""The CPU's elementwise operations, each compiled into a loop of its own."""

import ctypes
import functools
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from fusedsl.backends.cpu.codegen.code import Code, Vec, constant, memory_type, stored_as
from fusedsl.backends.cpu.codegen.conversions import from_memory, to_memory
from fusedsl.backends.cpu.elementwise import RULES, apply
from fusedsl.backends.cpu.host import OLDER_CPUS, host
from fusedsl.ir.dtypes import ALL, BF16, BITS, F16, F32, F64, HALVES, I32, U16
from fusedsl.ir.operations import OPERATIONS
from fusedsl.kernel.math.expansions import EXPANSIONS
from scripts.accuracy.arguments import random_floats
from scripts.accuracy.errors import same_bits, ulps
from scripts.accuracy.references import REFERENCES, true_values
from tests.helpers.elementwise_cases import Case, cases, check, operands

# Each processor that this machine can stand in for: its features, and the lanes to test it with.
PROCESSORS = {host().cpu_name: (host().features, host().vector_bytes // 4)} | {
    name: (OLDER_CPUS[name], lanes)
    for name, lanes in [("x86-64", 4), ("x86-64-v3", 8)]
    if OLDER_CPUS[name] < host().features
}
X86_FLUSH_SUBNORMALS = 0x9FC0

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
JIT = llvm.create_lljit_compiler()


def loop_ir(case, features, lanes, definitions, last_operand=None):
    """A function of a result, three operands and a count. `last_operand` may be a constant."""
    code = Code(features, definitions=definitions)
    values = []
    for number, array in enumerate(operands(case)):
        element = memory_type(array.dtype)
        address = code.assign(f"getelementptr {element}, ptr %in{number}, i64 %i")
        loaded = code.assign(f"load <{lanes} x {element}>, ptr {address}, align 1")
        values.append(from_memory(Vec(code, stored_as(array.dtype), lanes, loaded), array.dtype))
    if last_operand is not None:
        values[-1] = constant(code, last_operand, case.dtype, lanes)
    result = to_memory(apply(case.operation, values, case.result)).ref
    element = memory_type(case.result)
    body = "\n".join(code.lines)
    return f"""define void @{case}(ptr %out, ptr %in0, ptr %in1, ptr %in2, i64 %count) {{
entry: br label %loop
loop: %i = phi i64 [0, %entry], [%next, %loop]
  {body}
  %address = getelementptr {element}, ptr %out, i64 %i
  store <{lanes} x {element}> {result}, ptr %address, align 1
  %next = add i64 %i, {lanes}
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %exit
exit: ret void
}}"""


def module_ir(chosen, features, lanes, last_operand=None):
    definitions = {}
    loops = [loop_ir(case, features, lanes, definitions, last_operand) for case in chosen]
    return "\n".join([*loops, *definitions.values()])


def target_machine(triple, cpu, features, **options):
    flags = ",".join(f"+{name}" for name in features)
    return llvm.Target.from_triple(triple).create_target_machine(cpu, flags, reloc="pic", **options)


def optimized(ir, machine):
    module = llvm.parse_assembly(ir)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(2)
    tuning.loop_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


@functools.cache
def load(ir, processor, symbols):
    cpu = "x86-64" if host().is_x86 else "generic"  # the features alone say what may be used
    machine = target_machine(llvm.get_process_triple(), cpu, PROCESSORS[processor][0])
    builder = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(optimized(ir, machine)))
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.add_current_process().link(JIT, f"tests.{load.cache_info().misses}")


def exchange_float_mode(mode):
    """Set the register that says whether subnormals flush, and return what it held."""
    if not host().is_x86:
        return mode
    ir = """define i32 @exchange(i32 %new) {
      %slot = alloca i32
      call void @llvm.x86.sse.stmxcsr(ptr %slot)
      %old = load i32, ptr %slot
      store i32 %new, ptr %slot
      call void @llvm.x86.sse.ldmxcsr(ptr %slot)
      ret i32 %old
    }"""
    address = load(ir, host().cpu_name, ("exchange",))["exchange"]
    return ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint32)(address)(mode)


def compile_cases(chosen, processor, lanes=None, last_operand=None):
    """A function that runs any of the chosen cases on arrays."""
    features, usual_lanes = PROCESSORS[processor]
    ir = module_ir(chosen, features, lanes or usual_lanes, last_operand)
    library = load(ir, processor, tuple(map(str, chosen)))
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64)

    def run(case, arrays):
        result = np.empty(len(arrays[0]), case.result)
        pointers = [*(array.ctypes.data for array in [result, *arrays]), None, None][:4]
        mode = exchange_float_mode(X86_FLUSH_SUBNORMALS)
        signature(library[str(case)])(*pointers, len(result))
        exchange_float_mode(mode)
        return result

    return run


def test_every_operation_has_a_rule():
    assert RULES.keys() | EXPANSIONS.keys() >= OPERATIONS.keys()


@pytest.mark.sweep("float32-*", "bfloat16-x86-64-v3", "int8-x86-64", "uint64-x86-64-v3")
@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_operations_mean_what_they_do_in_jax(dtype, processor):
    run = compile_cases(cases(dtype), processor)
    for case in cases(dtype):
        check(case, run(case, operands(case)))


@pytest.mark.parametrize("processor", PROCESSORS)
def test_float32_functions_are_within_4_ulp_on_many_arguments(processor):
    run = compile_cases(cases(F32), processor)
    for name, (arrays, expected) in many_arguments().items():
        assert ulps(run(Case(name, F32, F32), arrays), expected).max() <= 4, name


@functools.cache
def many_arguments():
    rng = np.random.default_rng(0)
    pair = [random_floats(rng, F32, 1 << 16) for _ in range(2)]
    arrays = {name: pair[: OPERATIONS[name].arity] for name in REFERENCES}
    return {name: (arrays[name], true_values(name, arrays[name])) for name in REFERENCES}


@pytest.mark.parametrize(("dtype", "lanes"), [(F32, 1), (F32, 64), (F64, 2), (F16, 1)], ids=str)
def test_results_do_not_depend_on_the_number_of_lanes(dtype, lanes):
    usual = compile_cases(cases(dtype), host().cpu_name)
    other = compile_cases(cases(dtype), host().cpu_name, lanes)
    for case in cases(dtype):
        assert same_bits(other(case, operands(case)), usual(case, operands(case))).all(), case


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(I32, 0), (I32, -1), (I32, 7), (F32, 0.0), (F32, -0.0), (F32, np.nan), (BF16, 0.1), (F64, 2)],
    ids=str,
)
def test_results_do_not_depend_on_an_operand_being_constant(dtype, value):
    chosen = [
        case for case in cases(dtype) if case.operation in ("div", "rem", "max", "min", "pow")
    ]
    usual = compile_cases(cases(dtype), host().cpu_name)
    folded = compile_cases(chosen, host().cpu_name, last_operand=value)
    for case in chosen:
        x = operands(case)[0]
        assert same_bits(folded(case, [x]), usual(case, [x, np.full_like(x, value)])).all(), case


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_widens_exactly_and_every_tie_rounds_to_even(dtype, processor):
    halves = np.arange(1 << 16, dtype=U16).view(dtype)
    wide = compile_cases(cases(dtype), processor)(Case("convert", dtype, F32), [halves])
    assert same_bits(wide, halves.astype(F32)).all()

    tie = 1 << (15 if dtype == BF16 else 12)
    near = np.concatenate([wide.view(I32) + step for step in (0, tie - 1, tie, tie + 1)]).view(F32)
    narrow = compile_cases(cases(F32), processor)(Case("convert", F32, dtype), [near])
    with np.errstate(all="ignore"):
        assert same_bits(narrow, near.astype(dtype)).all()


@pytest.mark.sweep("*-avx2", "32-*")
@pytest.mark.parametrize(
    ("triple", "features"),
    [
        *(("x86_64-linux-gnu", OLDER_CPUS[name]) for name in ("x86-64", "x86-64-v3", "x86-64-v4")),
        ("aarch64-linux-gnu", frozenset({"neon"})),
    ],
    ids=["x86-64", "avx2", "avx512", "aarch64"],
)
@pytest.mark.parametrize("dtypes", [HALVES, [F32], [F64], BITS], ids=["16", "32", "64", "bits"])
def test_no_operation_calls_a_library(dtypes, triple, features):
    """The C math library would take one lane at a time."""
    machine = target_machine(triple, "generic", features, codemodel="small")  # calls by name
    ir = module_ir([case for dtype in dtypes for case in cases(dtype)], features, 4)
    assembly = machine.emit_assembly(optimized(ir, machine))
    called = set(re.findall(r"^\s+(?:bl?|callq?|jmpq?)\s+\*?([a-z_][\w.]*)", assembly, re.M))
    assert called or dtypes == BITS  # the slow paths are functions, so the pattern finds calls
    assert called <= set(re.findall(r"^([\w.]+):", assembly, re.M))
