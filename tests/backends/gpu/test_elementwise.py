"""The GPU's elementwise rules: their values in the interpreter, and their lowering for CUDA."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusedsl import fuse
from fusedsl.backends.gpu.elementwise import RULES, apply, trace_for_device
from fusedsl.backends.mosaic import elementwise as mosaic
from fusedsl.backends.triton import elementwise as triton_rules
from fusedsl.frontend import importer
from fusedsl.ir.dtypes import ALL, BF16, F16, F32, F64, FLOATS, I8, I32, I64, INTEGERS, U32
from fusedsl.ir.operations import OPERATIONS, Operation
from fusedsl.kernel.math.expansions import EXPANSIONS
from fusedsl.ops.elementwise import apply as ops_apply
from fusedsl_primitives import bind, flatten, replay
from scripts.accuracy.errors import same_bits
from tests.helpers.checking import needs_triton, random, shaped
from tests.helpers.cuda_lowering import lower_for_cuda
from tests.helpers.elementwise_cases import Case, cases, check, operands
from tests.helpers.pallas_calls import kernel, kernel_of_cases

JUNK = 85


def test_every_operation_has_a_rule():
    assert {*RULES, *triton_rules.RULES, *EXPANSIONS} >= OPERATIONS.keys()


@pytest.mark.sweep("float32", "int8")
@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_operations_mean_what_they_do_in_jax(dtype):
    chosen = cases(dtype)
    with jax.enable_x64():
        results = kernel_of_cases(chosen, interpret=True)(list(map(operands, chosen)))
    for case, result in zip(chosen, results, strict=True):
        check(case, np.asarray(result))


def as_on_a_device(eqn, *inputs):
    """XLA defines what LLVM leaves undefined, so the interpreter would hide a missing guard."""
    [result], name = bind(eqn, *inputs), eqn.primitive.name
    x, y = (np.asarray(value) for value in (inputs[0], inputs[-1]))
    if name in ("div", "rem"):
        assert not ((y == 0) | ((y == -1) & (x == np.iinfo(result.dtype).min))).any(), "it traps"
    elif name.startswith("shift"):
        result = jnp.where((y < 0) | (y >= 8 * result.itemsize), JUNK, result)
    elif name == "convert_element_type" and x.dtype in FLOATS and result.dtype in INTEGERS:
        result = jnp.where(x < float(np.iinfo(result.dtype).max + 1), result, JUNK)
    return [result]


@pytest.mark.sweep("int8", "float32")
@pytest.mark.parametrize("dtype", [I8, U32, I64, F32], ids=str)
def test_rules_for_the_device_rely_on_nothing_undefined(dtype, x64):
    """Mosaic GPU replays the same rules."""
    for case in cases(dtype):
        on_integers = dtype in INTEGERS and case.operation.startswith(("div", "rem", "shift"))
        if on_integers or (
            dtype in FLOATS and case.operation == "convert" and case.result in INTEGERS
        ):
            rule = partial(apply, case.operation, dtype=case.result, interpret=False)
            jaxpr, _ = flatten(jax.make_jaxpr(rule)(operands(case)))
            check(case, np.asarray(replay(jaxpr, *operands(case), apply=as_on_a_device)[0]))


def lower_for_the_device(call, arguments):
    with jax.enable_x64():
        return lower_for_cuda(call, arguments)


@needs_triton
@pytest.mark.sweep("bool", "int8", "uint64", "bfloat16", "float32")
@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_operations_lower_for_the_device(dtype):
    call = kernel_of_cases(cases(dtype), interpret=False)
    assert "triton" in lower_for_the_device(call, list(map(operands, cases(dtype))))


@needs_triton
@pytest.mark.parametrize("dtype", [I32, F32], ids=str)
def test_operations_on_scalar_constants_lower_for_the_device(dtype):
    def on_constants(case):
        constants = [jnp.ones((), array.dtype) for array in operands(case)]
        return triton_rules.apply(case.operation, constants, case.result, interpret=False)

    call = kernel(lambda _: list(map(on_constants, cases(dtype))), interpret=False)
    assert "triton" in lower_for_the_device(call, [])


@needs_triton
@pytest.mark.parametrize(
    "fn",
    [lambda x: x.min(1), lambda x: x + np.uint64(2**63)],
    ids=["the identity of min", "a constant"],
)
def test_uint64_constants_of_63_bits_and_more_lower(fn, triton, x64):
    assert "triton" in lower_for_cuda(fuse(fn, strict=True), shaped((37, 300), "uint64"))
    triton.check_exact(fn, random((37, 300), "uint64"))


@pytest.mark.parametrize("modes", [(False, True), (True, False)], ids=str)
def test_a_cached_rule_does_not_depend_on_the_mode_that_first_traced_it(modes):
    trace_for_device.cache_clear()
    mosaic._rule.cache_clear()
    for has_x64 in modes:
        with jax.enable_x64(has_x64):
            assert not mosaic.supports("add", (F64, F64), F64)
            for name, dtype in [("max", F32), ("erf", F32), ("shift_left", I32)]:
                rule = mosaic._rule(name, (dtype,) * OPERATIONS[name].arity, dtype)
                atoms = (atom for eqn in rule.eqns for atom in (*eqn.invars, *eqn.outvars))
                assert max(atom.aval.dtype.itemsize for atom in atoms) == 4


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_interpreter_rounds_after_every_operation(dtype):
    narrow = {F64: F32, F32: BF16, BF16: F16, F16: BF16}[dtype]

    def chains(do, x, y):
        one = jnp.ones_like(x)
        return [
            do("sub", [do("mul", [x, y], dtype), x], dtype),
            do("add", [do("add", [x, 1000 * one], dtype), -1000 * one], dtype),
            do("div", [x, 3 * one], dtype),
            do("convert", [do("convert", [x], narrow)], dtype),
        ]

    def in_kernel(name, values, result):
        return apply(name, values, result, interpret=True)

    def eagerly(name, values, result):
        return OPERATIONS[name].jax(*values, *[result] * (name == "convert"))

    arguments = operands(Case("add", dtype, dtype))
    with jax.enable_x64():
        actual = kernel(lambda pair: chains(in_kernel, *pair), interpret=True)(arguments)
        expected = chains(eagerly, *map(jnp.asarray, arguments))
    for result, reference in zip(actual, expected, strict=True):
        assert same_bits(np.asarray(result), np.asarray(reference)).all()


def test_an_expansion_serves_every_back_end(backend, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "square", Operation("square", 1, FLOATS, lax.square))
    monkeypatch.setitem(EXPANSIONS, "square", lambda x: x * x)
    monkeypatch.setitem(importer.RULES, "square", partial(ops_apply, "square"))
    x = random((384,), "bfloat16")
    assert "square(" in backend.explain(lambda x: lax.square(x), x).kernels[0].ir
    backend.check_exact(lambda x: lax.square(x), x)
    assert mosaic.supports("square", (BF16,), BF16)
