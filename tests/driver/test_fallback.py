"""What is left to XLA, and functions that leave kernels little to do."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from fusedsl import FusionError, explain
from tests.helpers.checking import assert_same_bits, op_by_op, random

X = random((7, 19))


def doubling(name):
    """A user's own primitive, about which the compiler can know nothing."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x: x + x)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda ctx, x: [stablehlo.add(x, x)])
    return primitive


def around(primitive):
    """A function that uses `primitive` between other operations, and the line that does."""

    def fn(x):
        y = primitive.bind(x * 3 + x.min(1, keepdims=True))
        return y - y.max(1, keepdims=True)

    return fn, f"{__file__}:{inspect.getsourcelines(fn)[1] + 1}"


def fallbacks_of(backend, fn, *args):
    """Check the results first."""
    fused = backend.fuse(fn, strict=False)
    assert_same_bits(fused(*args), op_by_op(fn, *args))
    return explain(fused, *args).fallbacks


@pytest.mark.parametrize("name", ["twice", "exp"], ids=["unknown", "named as one of JAX's"])
def test_an_unknown_primitive_falls_back_alone(backend, name):
    (fn, line), x = around(doubling(name)), random((1031, 1031), "int32")
    (fallback,) = fallbacks_of(backend, fn, x)
    assert (fallback.op, fallback.location) == (name, line)
    assert "no kernel" in fallback.reason
    assert len(explain(backend.fuse(fn, strict=False), x).kernels) == 2


def test_strict_names_the_operation_and_its_line(backend):
    fn, line = around(doubling("twice"))
    with pytest.raises(FusionError, match="twice has no kernel") as caught:
        backend.fuse(fn)(X)
    assert str(caught.value).startswith(line)


def test_a_fallback_with_several_results_some_unused(backend):
    fallbacks = fallbacks_of(backend, lambda x: jax.lax.top_k(x * 2, 3)[1] + 1, X)
    assert "top_k" in [fallback.op for fallback in fallbacks]


@pytest.mark.parametrize("dtype", ["complex64", "float8_e4m3fn"])
def test_types_that_kernels_lack(backend, dtype):
    def fn(x, z):
        return jnp.real(-(x * 2).astype(dtype)).astype(x.dtype) * 2, z.T, jnp.ones((), dtype)

    args = X, X.astype(jnp.dtype(dtype))
    assert any(dtype in fallback.reason for fallback in fallbacks_of(backend, fn, *args))
    with pytest.raises(FusionError, match=dtype):
        backend.fuse(fn)(*args)


def test_keys_pass_through_and_are_used(backend):
    def fn(x, keys):
        return x + jax.random.bits(keys[1], x.shape), jax.random.split(keys[0]), keys

    args = random((7, 19), "uint32"), jax.random.split(jax.random.key(0))
    results, expected = backend.fuse(fn, strict=False)(*args), op_by_op(fn, *args)
    assert_same_bits(results[0], expected[0])
    for keys, wanted in zip(results[1:], expected[1:], strict=True):
        assert_same_bits(jax.random.key_data(keys), jax.random.key_data(wanted))


def test_unused_inputs(backend):
    unused = X.astype(np.complex64), jax.random.key(0), np.zeros((0, 3), np.int8)
    backend.check_exact(lambda a, x, b, c: x * 2, unused[0], X, *unused[1:])


def test_dead_code_is_no_fallback(backend):
    backend.check_exact(lambda x: (jnp.sort(x), x * 2)[1], X)


OUTPUTS = {
    "an input": lambda x: (x, x + 1, x),
    "an input under another shape": lambda x: (x.reshape(-1), x[None], x * 1),
    "literals": lambda x: (jnp.float32(-0.0), jnp.ones(3, bool), jnp.full((2, 67), 7), x + 1),
    "a counter": lambda x: jnp.arange(67),
    "a constant array": lambda x: (jnp.asarray(X), x + X),
    "one value twice": lambda x: [x * 2] * 2,
    "equal values": lambda x: (x * 2, x * 2, (x * 2).reshape(-1), x.max(), x.max(keepdims=True)),
    "a value and its consumer": lambda x: (x * 2, (x * 2).max(1), (x * 2).T),
    "nothing": lambda x: (),
}


@pytest.mark.parametrize("fn", OUTPUTS.values(), ids=OUTPUTS)
def test_outputs_that_are(backend, fn):
    backend.check_exact(fn, X)


def test_one_array_as_two_arguments(backend):
    x = jnp.asarray(X)
    backend.check_exact(lambda a, b: (a * b, b), x, x)
