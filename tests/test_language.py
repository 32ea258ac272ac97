"""Fusions built by hand: each operation against jax.numpy, and each mistake's message."""

import inspect
import itertools
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from checking import assert_keeps_promise, assert_same_bits, op_by_op, random
from fusedsl import Fusion, FusionError, FusionGuard, explain, fuse, ops
from fusedsl.frontend.evaluate import as_function
from fusedsl.ir import dtypes

X, ROW = random((5, 19)), random((19,))
DTYPES = [dtype.name for dtype in dtypes.ALL]


def built(build, *args, symbolic=False):
    """A Fusion of `build(ops, *inputs)`, with an input like each of `args`."""
    fusion = Fusion()
    with FusionGuard(fusion):
        inputs = [fusion.input([None] * x.ndim if symbolic else x.shape, x.dtype) for x in args]
        results = build(ops, *inputs)
        fusion.output(*(results if isinstance(results, tuple) else [results]))
    return fusion


class JaxNumpy:
    """jax.numpy, with the few operations that JAX keeps elsewhere."""

    rsqrt = staticmethod(lambda x: jax.lax.rsqrt(x / 1))
    sigmoid = staticmethod(lambda x: jax.nn.sigmoid(x / 1))
    erf = staticmethod(jax.scipy.special.erf)

    def __getattr__(self, name):
        return getattr(jnp, name)


def check(build, *args, symbolic=False):
    results = fuse(built(build, *args, symbolic=symbolic), strict=True)(*args)
    assert_keeps_promise(results, lambda *arrays: build(JaxNumpy(), *arrays), *args)


def test_softmax_with_symbolic_extents(backend):
    fusion = Fusion()
    with FusionGuard(fusion):
        x = fusion.input((None, None), "float32")
        e = ops.exp(x - ops.max(x, axis=-1, keepdims=True))
        fusion.output(e / ops.sum(e, axis=-1, keepdims=True))
    softmax = backend.fuse(fusion)

    for x in (X, random((1, 131)), random((3, 1))):
        assert_keeps_promise(softmax(x), jax.nn.softmax, x)
    assert [kernel.scheduler for kernel in explain(softmax, X).kernels] == ["normalization"]

    def gradients(fn):
        return jax.vmap(jax.grad(lambda x: (fn(x) * ROW).sum()))

    batch = random((2, 5, 19))
    # Each element is a weight, of up to one, times the difference of two numbers of ROW's size.
    assert_keeps_promise(gradients(softmax)(batch), gradients(jax.nn.softmax), batch, scale=0.1)


ON_NUMBERS = ["abs", "negative", "sign"]
TO_FLOAT = ["cos", "erf", "exp", "expm1", "log", "log1p", "rsqrt", "sigmoid", "sin", "sqrt", "tanh"]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum", *COMPARISONS]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor"]
REDUCTIONS = ["all", "any", "max", "mean", "min", "prod", "sum", "var"]
OTHERS = {
    "arange": lambda np_, x: (np_.arange(x.shape[1]) + x, np_.arange(3, dtype="bfloat16")),
    "astype": lambda np_, x: (np_.astype(x * 9, "int8"), x.astype(bool), x.astype(jnp.bfloat16)),
    "broadcast_to": lambda np_, x: np_.broadcast_to(x.max(0, keepdims=True), (2, *x.shape)),
    "expand_dims": lambda np_, x: (np_.expand_dims(x, -1), np_.expand_dims(x, (0, 2))),
    "flip": lambda np_, x: (np_.flip(x), np_.flip(x, -1), np_.flip(x, (1, 0))),
    "full": lambda np_, x: (np_.full(x.shape, 2.5), np_.full(3, True), np_.full((), 7, "uint8")),
    "invert": lambda np_, x: (np_.invert(x > 0), np_.invert((x * 9).astype("int16"))),
    "power": lambda np_, x: (x**0, x**3, x**-2, x ** np.int32(2), x**0.5, 2**x, np_.power(x, x)),
    "reshape": lambda np_, x: (np_.reshape(x, -1), np_.reshape(x.T, (x.shape[0], 1, -1))),
    "transpose": lambda np_, x: np_.transpose(np_.expand_dims(x, 0), (-1, 0, 1)),
    "where": lambda np_, x: (np_.where(x > 0, x, 0), np_.where(x, 1, 2.0)),
}


def test_every_exported_operation_is_tested_here():
    tested = [*ON_NUMBERS, *TO_FLOAT, *BINARY, *BITWISE, *REDUCTIONS, *OTHERS]
    assert set(ops.__all__) <= set(tested)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_unary_operations(dtype):
    x = np.array([-7, -1.5, -0.0, 0, 0.25, 1, 3, 11]).astype(dtype)
    check(lambda np_, x: tuple(getattr(np_, name)(x) for name in ON_NUMBERS + TO_FLOAT), x)


@pytest.mark.parametrize(
    ("names", "left", "right"),
    [
        (BINARY, "float32", "bfloat16"),
        (BINARY + BITWISE, "int8", "uint8"),
        (["add", "multiply", "maximum", "minimum", *COMPARISONS, *BITWISE], "bool", "bool"),
    ],
)
def test_binary_operations(names, left, right):
    args = random((5, 1), left), random((19,), right)
    check(lambda np_, x, y: tuple(getattr(np_, name)(x, y) for name in names), *args)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8", "bool"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (-1, True), ((2, 0), False)])
def test_reductions(dtype, axis, keepdims):
    def reductions(np_, x):
        return tuple(getattr(np_, name)(x, axis, keepdims=keepdims) for name in REDUCTIONS)

    check(reductions, abs(random((2, 3, 4), dtype)), symbolic=True)


@pytest.mark.parametrize("build", OTHERS.values(), ids=OTHERS)
def test_other_operations(build):
    check(build, X, symbolic=True)


def test_operators_and_their_reflections():
    names = ["add", "sub", "mul", "truediv", "and_", "or_", "xor", "eq", "ne", "lt", "le", "gt"]

    def operators(np_, x):
        pairs = [(x, 3), (3, x), (np.int16(3), x)]
        binary = [getattr(operator, name)(*pair) for name in [*names, "ge"] for pair in pairs]
        return *binary, -x, abs(x), ~x, x.sum(), x.min(), x.mean(), x.var()

    check(operators, np.array([-128, -2, 0, 3, 4, 127], np.int8))


def test_an_extent_as_a_number():
    def scaled(np_, x):
        rows, columns = x.shape
        return x / columns, x + (rows * columns - 1), np_.full((2,), rows)

    check(scaled, X, symbolic=True)


def test_an_extent_on_the_left_of_a_tensor():
    check(lambda _, x: (x.shape[0] * x, x.shape[1] + x, x.shape[1] - x), X, symbolic=True)


def result_type(np_, name, operands):
    """None if `np_` refuses the operands. A string among them stands for an array of that type."""
    places = [place for place, x in enumerate(operands) if isinstance(x, str)]
    args = [jax.ShapeDtypeStruct((3,), operands[place]) for place in places]

    def build(np_, *arrays):
        given = dict(enumerate(operands)) | dict(zip(places, arrays, strict=True))
        return getattr(np_, name)(*given.values())

    refusal = FusionError if np_ is ops else TypeError
    try:
        if np_ is ops:
            return built(build, *args).outputs[0].dtype
        return jax.eval_shape(lambda *arrays: build(np_, *arrays), *args).dtype
    except refusal:
        return None


@pytest.mark.parametrize("wide", [False, True], ids=["x32", "x64"])
def test_promotion(wide):
    kinds = [name for name in DTYPES if wide or "64" not in name]
    numbers = [True, 2, 2.5, np.int8(2), np.float16(2), np.float64(2)]
    unary = [*ON_NUMBERS, "exp", "invert", *REDUCTIONS]
    calls = [(name, (kind,)) for name in unary for kind in kinds]
    pairs = [*itertools.combinations_with_replacement(kinds, 2), *itertools.product(kinds, numbers)]
    calls += [(name, pair) for name in ["subtract", "divide", "bitwise_or"] for pair in pairs]
    calls += [("power", (kind, number)) for kind in kinds for number in numbers]
    with jax.enable_x64(wide):
        found = [(call, result_type(ops, *call), result_type(jnp, *call)) for call in calls]
    assert [(call, ours, jaxs) for call, ours, jaxs in found if str(ours) != str(jaxs)] == []


def test_a_fused_fusion_does_not_change_with_it():
    fusion = built(lambda _, x: x + 1, X)
    fused = fuse(fusion, strict=True)
    with FusionGuard(fusion):
        fusion.output(fusion.inputs[0] * fusion.input((), "float32"))
    assert_same_bits(fused(X), X + 1)
    assert_same_bits(fuse(fusion, strict=True)(X, 2), (X + 1, X * 2))


def test_guards_nest():
    with FusionGuard(Fusion()) as outer:
        x = outer.input(X.shape, X.dtype)
        inner = built(lambda _, y: -y, X)
        outer.output(x * 2)
    assert_same_bits([op_by_op(as_function(f), X) for f in (inner, outer)], [-X, X * 2])


FOREIGN = Fusion().input((None,), "float32")
MISTAKES = [
    (lambda x: x + X, "takes a TensorView, not ndarray"),
    (lambda x: x * 1j, "takes a TensorView, not complex"),
    (lambda x: x + np.str_("1"), "takes a TensorView, not str_"),
    (lambda x: ops.sum([x]), "sum takes a TensorView, not list"),
    (lambda x: ops.add(x), "add takes 2 operands, not 1"),
    (lambda x: x + x.T, "float32[19, 5] do not broadcast"),
    (lambda x: x & x, "and does not take float32"),
    (lambda x: x.astype("int8") + 128, "128 does not fit in int8"),
    (lambda x: x + 10**400, "does not fit in"),
    (lambda x: x.astype("int8") ** -1, "negative power -1"),
    (lambda x: x.astype("int8") ** x.astype("int8"), "pow does not take int8"),
    (lambda x: x.astype("complex64"), "dtype must be one of"),
    (lambda x: x.astype("real"), "not 'real'"),
    (lambda x: x.astype(None), "not None"),
    (lambda x: x.sum(2), "axis 2 is out of range for a tensor of 2 dimensions"),
    (lambda x: x.sum(0.5), "an axis must be an integer, not 0.5"),
    (lambda x: x.sum(np.array(0.5)), "an axis must be an integer"),
    (lambda x: x.sum((1, -1)), "name one axis twice"),
    (lambda x: ops.full((0, 2), 1.0).max(0), "max over an empty axis"),
    (lambda x: ops.full((2,), x), "full takes a number to fill with, not TensorView"),
    (lambda x: ops.full((2,), -1, "uint8"), "-1 does not fit in uint8"),
    (lambda x: ops.full((-2,), 1), "has a negative extent"),
    (lambda x: ops.arange(2.5), "an extent must be an integer, not 2.5"),
    (lambda x: ops.reshape(x, (7, -1)), "cannot reshape"),
    (lambda x: ops.reshape(x, (-1, -1)), "cannot reshape"),
    (lambda x: ops.broadcast_to(x, (19,)), "cannot broadcast"),
    (lambda x: ops.transpose(x, (0,)), "is not an order of the axes"),
    (lambda x: ops.expand_dims(x, None), "an axis must be an integer, not None"),
    (lambda x: x if x > 0 else -x, "Python cannot branch on it: use ops.where"),
    (lambda x: x + FOREIGN, "belongs to another Fusion"),
    (lambda x: FOREIGN, "belongs to another Fusion"),
    (lambda x: x / FOREIGN.shape[0], "extent of another Fusion"),
    (lambda x: ops.arange(FOREIGN.shape[0]), "extent of another Fusion"),
    (lambda x: x.fusion.input(FOREIGN.shape, "float32"), "extent of another Fusion"),
    (lambda x: x.fusion.input(3, "float32"), "an input's shape is a tuple"),
    (lambda x: 1.0, "output takes a TensorView, not float"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[text for _, text in MISTAKES])
def test_a_mistake_while_building(mistake, message):
    with pytest.raises(FusionError, match=re.escape(message)):
        built(lambda _, x: mistake(x), X)


def test_mistakes_with_the_guard():
    with pytest.raises(FusionError, match="no Fusion is active"):
        ops.exp(FOREIGN)
    with pytest.raises(FusionError, match="FusionGuard takes a Fusion, not str"):
        FusionGuard("fusion")
    with pytest.raises(FusionError, match="has no output"):
        fuse(Fusion())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X,), "takes 2 arguments, not 1"),
        ((X, ROW.astype(np.int32)), "argument 1 of fusion is int32[19], not"),
        ((X, X), "argument 1 of fusion is float32[5, 19], not"),
        ((X, "row"), "argument 1 of fusion is str"),
        ((X, ROW[1:]), "argument 1 of fusion has shape (18,), not (19,)"),
        ((X[1:], ROW), "argument 0 of fusion has shape (4, 19), not (5, 19)"),
    ],
)
def test_wrong_arguments(args, message):
    with FusionGuard(Fusion()) as fusion:
        x = fusion.input((5, None), "float32")
        fusion.output(x + fusion.input(x.shape[1:], "float32"))
    with pytest.raises(FusionError, match=re.escape(message)):
        fuse(fusion)(*args)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda _, x: x + x.T, (5, 19)),
        (lambda _, x: x + x.T, (5, 1)),
        (lambda _, x: ops.reshape(x, (2, -1)), (5, 19)),
        (lambda _, x: ops.reshape(x, (x.shape[0], -1)), (0, 19)),
        (lambda _, x: x.max(0), (0, 19)),
    ],
    ids=["unequal", "not stretched", "odd", "undetermined", "empty"],
)
def test_extents_that_turn_out_wrong_are_reported_at_the_users_line(build, shape):
    fused = fuse(built(build, X, symbolic=True))
    with pytest.raises(FusionError) as caught:
        fused(random(shape))
    assert str(caught.value).startswith(f"{__file__}:{inspect.getsourcelines(build)[1]}: ")
