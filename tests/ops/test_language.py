"""Fusions built by hand: each operation against jax.numpy, and each mistake's message."""

import inspect
import itertools
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, explain, fuse, ops
from fusedsl.api.fusions import as_function
from fusedsl.ir import dtypes
from tests.helpers.built_fusions import JaxNumpy, built, check, in_jax
from tests.helpers.checking import assert_keeps_promise, assert_same_bits, op_by_op, random

X, ROW = random((5, 19)), random((19,))
DTYPES = [dtype.name for dtype in dtypes.ALL]


@pytest.mark.sweep("cpu")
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

    def in_jax_numpy(x):
        e = jnp.exp(x - x.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    batch = random((2, 5, 19))
    assert_same_bits(gradients(softmax)(batch), gradients(backend.fuse(in_jax_numpy))(batch))


ON_NUMBERS = ["abs", "negative", "sign", "floor", "ceil", "round", "trunc", "square", "copy"]
ON_NUMBERS += ["isfinite", "isnan", "logical_not", "real", "imag", "conj"]
TO_FLOAT = ["cos", "erf", "exp", "expm1", "log", "log1p", "rsqrt", "sigmoid", "sin", "sqrt", "tanh"]
TO_FLOAT += ["arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "cbrt", "cosh", "erfc"]
TO_FLOAT += ["erfinv", "exp2", "log2", "reciprocal", "sinh", "tan", "angle"]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum", *COMPARISONS]
BINARY += ["floor_divide", "remainder", "fmod", "arctan2", "hypot", "nextafter"]
BINARY += ["logical_and", "logical_or", "logical_xor"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"]
REDUCTIONS = ["all", "any", "max", "mean", "min", "prod", "sum", "var"]
OTHERS = {
    "arange": lambda np_, x: (
        np_.arange(x.shape[1]) + x,
        np_.arange(3, dtype="bfloat16"),
        np_.arange(2, x.shape[1], 3),
        np_.arange(x.shape[0], -4, -2),
        np_.arange(x.shape[1], x.shape[0]),
        np_.arange(-1, 2.1, 0.25),
    ),
    "argmax": lambda np_, x: (np_.argmax(x), np_.argmax(x, 0), np_.argmax(x > 0, keepdims=True)),
    "argmin": lambda np_, x: np_.argmin(x, -1, keepdims=True),
    "clip": lambda np_, x: (np_.clip(x, -1, x[0]), np_.clip(x, max=0), np_.clip(x > 0, 0.5)),
    "concatenate": lambda np_, x: (np_.concatenate([x, x > 0]), np_.concatenate([x, x[:, 3:]], -1)),
    "dynamic_slice": lambda np_, x: [
        np_.dynamic_slice(x, starts, (2, x.shape[1] - 3))
        for starts in [(1, -17), (np_.argmax(x[:, 0]) - 9, 99), (-np_.argmin(x[:, 0]) - 1, 0)]
    ],
    "dynamic_update_slice": lambda np_, x: (
        np_.dynamic_update_slice(x, -x[:2, :3], (np_.argmax(x[:, 0]), -4)),
        np_.dynamic_update_slice(x[0], x[1, :2], [np_.full((), 2**32 - 1, "uint32")]),
        np_.dynamic_update_slice(x * 1j, x[:1] + 2j, (x.shape[0] - 2, 0)).imag,
    ),
    "eye": lambda np_, x: (np_.eye(*x.shape) * x, np_.eye(3, k=-1, dtype=bool), np_.eye(1, 4, 2)),
    "grouped": lambda np_, x: np_.grouped(
        [("sum", x > 0), ("max", x), ("welford", x * 2), ("all", x), ("mean", x)], 0
    ),
    "matmul": lambda np_, x: (x @ x.T, x @ x[0], x[:, 0] @ x, x[0] @ x[1], (x > 1) @ (x.T > 1)),
    "ones": lambda np_, x: (np_.ones(x.shape), np_.ones((), bool)),
    "pad": lambda np_, x: (np_.pad(x, 1), np_.pad(x, [(0, 2), (3, 0)], constant_values=-1.5)),
    "shift": lambda np_, x: (
        np_.shift(x, 2, -1),
        np_.shift(x, (-1, 3), fill_value=7),
        np_.shift(x, 9, 0),
    ),
    "sliding_window_view": lambda np_, x: (
        np_.sliding_window_view(x, (3, 2), (1, 0)),
        np_.sliding_window_view(x, 4, -1, strides=3),
        np_.sliding_window_view(x, 17, 1),
    ),
    "squeeze": lambda np_, x: (np_.squeeze(x[None, :, None]), np_.squeeze(x[:1], 0)),
    "stack": lambda np_, x: (np_.stack([x, -x]), np_.stack([x, x > 0, x], -1)),
    "swapaxes": lambda np_, x: np_.swapaxes(x[None], 0, -1),
    "welford": lambda np_, x: (np_.welford(x + 100, -1, keepdims=True), x.var(0, ddof=1)),
    "zeros": lambda np_, x: np_.zeros(x.shape[0], "int8"),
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
    tested += ["view_as_real", "view_as_complex", "random"]  # in the files beside this one
    tested += ["scan", "while_loop", "fori_loop", "cond", "switch"]
    assert set(ops.__all__) <= set(tested)


@pytest.mark.long("a sweep over many operations")
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_unary_operations(dtype):
    x = np.array([-7, -1.5, -0.0, 0, 0.25, 1, 3, 11]).astype(dtype)
    check(lambda np_, x: tuple(getattr(np_, name)(x) for name in ON_NUMBERS + TO_FLOAT), x)


@pytest.mark.sweep("*-float32-bfloat16")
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


@pytest.mark.parametrize(
    ("dtype", "axis", "keepdims"),
    [("float32", (2, 0), False), ("bfloat16", -1, True), ("uint8", None, False), ("bool", 1, True)],
)
def test_reductions(dtype, axis, keepdims):
    def reductions(np_, x):
        return tuple(getattr(np_, name)(x, axis, keepdims=keepdims) for name in REDUCTIONS)

    check(reductions, abs(random((2, 3, 4), dtype)), symbolic=True)


@pytest.mark.parametrize("build", OTHERS.values(), ids=OTHERS)
def test_other_operations(build):
    check(build, X, symbolic=True)


@pytest.mark.long("a sweep over many operations")
@pytest.mark.parametrize("name", ["shift", "sliding_window_view", "welford"])
def test_gradients_of_other_operations(name):
    def gradient(fn):
        return jax.grad(lambda x: sum(jnp.sin(1.0 * y).sum() for y in jax.tree.leaves(fn(x))))

    fused = fuse(built(OTHERS[name], X, symbolic=True), strict=True)
    reference = gradient(lambda x: OTHERS[name](JaxNumpy(), x))
    assert_keeps_promise(gradient(fused)(X), reference, X)


@pytest.mark.sweep("cpu-grid")
@pytest.mark.parametrize("kind", ["serial", "grid"])
def test_a_group_of_reductions_in_one_nest(backend, kind):
    """Under a schedule by hand, the kernel is made from the Fusion's own nodes."""

    def build(np_, x):
        windows = np_.sliding_window_view(np_.copy(x), 3, 0)
        group = [("welford", windows + 100), ("max", windows), ("sum", windows > 0)]
        return np_.grouped([*group, ("welford", windows)], 1)

    x = random((5, 131))
    fusion = built(build, x, symbolic=True)
    (group,) = [expr for expr in fusion.exprs() if len(expr.outputs) > 1]
    group.output.split(1, 16).reorder([0, 3, 1, 2]).parallelize(3, "vectorize")
    for axis, loop in enumerate(["grid", "grid", kind]):
        group.output.parallelize(axis, loop)
    assert_keeps_promise(list(backend.fuse(fusion)(x)), in_jax(build), x)
    assert backend.schedulers(fusion, x)[0] == "by hand"


def divisions(np_, x, y):
    return x // y, x % y, np_.fmod(x, y)


@pytest.mark.sweep("int8")
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integer_division_at_the_edges(dtype):
    x = np.array([-128, -7, -1, 0, 1, 3, 127]).astype(dtype)
    check(divisions, x[:, None], x)


def test_float_division_at_the_edges():
    """Against numpy, since versions of JAX differ on `x // 0.0`."""
    y = np.array([-7.5, -1, 0, 0.25, 3, np.nan], np.float32)
    with np.errstate(all="ignore"):
        expected = divisions(np, y[:, None], y)
    results = fuse(built(divisions, y[:, None], y), strict=True)(y[:, None], y)
    np.testing.assert_array_equal(results, expected)


def test_matmul_with_batches_and_wide_sums():
    def products(np_, a, b):
        small = (a * 40).astype("int8"), (b * 40).astype("int8")
        wide = np_.matmul(a, b, preferred_element_type="float32")
        return a @ b, wide, np_.matmul(*small, preferred_element_type="int32"), a[0, 0, 0] @ b

    check(products, random((2, 1, 3, 37), "bfloat16"), random((4, 37, 5), "bfloat16"))


@pytest.mark.parametrize("symbolic", [False, True])
def test_indexing_as_in_numpy(symbolic):
    bounds = [None, -9, -2, 0, 1, 5, 9]
    cuts = [slice(*x) for x in itertools.product(bounds, bounds, [None, 2, -1, -3])]
    keys = [*cuts, -1, (..., 2), (None, 1, None, ...), (slice(1, None), -3), (), (4, 18)]
    fusion = built(lambda _, x: tuple(x[key] for key in keys), X, symbolic=symbolic)
    assert_same_bits(op_by_op(as_function(fusion), X), tuple(X[key] for key in keys))
    check(lambda _, x: tuple(x[key] for key in keys[::23]), X, symbolic=symbolic)


@pytest.mark.long("a sweep over many operations")
def test_operators_and_their_reflections():
    names = ["add", "sub", "mul", "truediv", "and_", "or_", "xor", "eq", "ne", "lt", "le", "gt"]
    names += ["floordiv", "mod", "lshift", "rshift"]

    def operators(np_, x):
        pairs = [(x, 3), (3, x), (np.int16(3), x)]
        binary = [getattr(operator, name)(*pair) for name in [*names, "ge"] for pair in pairs]
        return *binary, -x, abs(x), ~x, x.sum(), x.min(), x.mean(), x.var()

    x = np.array([-128, -2, 0, 3, 4, 127], np.int8)
    assert_keeps_promise(list(op_by_op(as_function(built(operators, x)), x)), in_jax(operators), x)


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
    unary = ["abs", "negative", "sign", "square", "floor", "exp", "invert", *REDUCTIONS]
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
    (lambda x: x + np.str_("1"), "takes a TensorView, not str_"),
    (lambda x: ops.sum([x]), "sum takes a TensorView, not list"),
    (lambda x: ops.add(x), "add takes 2 operands, not 1"),
    (lambda x: x + x.T, "float32[19, 5] do not broadcast"),
    (lambda x: x & x, "and does not take float32"),
    (lambda x: x.astype("int8") + 128, "128 does not fit in int8"),
    (lambda x: x + 10**400, "does not fit in"),
    (lambda x: x.astype("int8") ** -1, "negative power -1"),
    (lambda x: x.astype("int8") ** x.astype("int8"), "pow does not take int8"),
    (lambda x: x.astype("float8_e5m2"), "dtype must be one of"),
    (lambda x: x.astype("real"), "not 'real'"),
    (lambda x: x.astype(None), "not None"),
    (lambda x: x.sum(2), "axis 2 is out of range for a tensor of 2 dimensions"),
    (lambda x: x.sum(0.5), "an axis must be an integer, not 0.5"),
    (lambda x: x.sum(np.array(0.5)), "an axis must be an integer"),
    (lambda x: x.sum((1, -1)), "name one axis twice"),
    (lambda x: ops.full((0, 2), 1.0).max(0), "max over an empty axis"),
    (lambda x: ops.full((2,), "1", int), "full takes a number to fill with, not str"),
    (lambda x: ops.full((2,), -1, "uint8"), "-1 does not fit in uint8"),
    (lambda x: ops.full((-2,), 1), "has a negative extent"),
    (lambda x: ops.zeros(2.5), "an extent must be an integer, not 2.5"),
    (lambda x: ops.reshape(x, (7, -1)), "cannot reshape"),
    (lambda x: ops.reshape(x, (-1, -1)), "cannot reshape"),
    (lambda x: ops.broadcast_to(x, (19,)), "cannot broadcast"),
    (lambda x: ops.transpose(x, (0,)), "is not an order of the axes"),
    (lambda x: ops.expand_dims(x, None), "an axis must be an integer, not None"),
    (lambda x: x if x > 0 else -x, "Python cannot branch on it: use ops.where"),
    (lambda x: x + FOREIGN, "belongs to another Fusion"),
    (lambda x: FOREIGN, "belongs to another Fusion"),
    (lambda x: x / FOREIGN.shape[0], "n0 belongs to another Fusion"),
    (lambda x: ops.arange(FOREIGN.shape[0]), "n0 belongs to another Fusion"),
    (lambda x: x.fusion.input(FOREIGN.shape, "float32"), "n0 belongs to another Fusion"),
    (lambda x: x.fusion.input(3, "float32"), "an input's shape is a tuple"),
    (lambda x: ops.astype(FOREIGN, "float32"), "belongs to another Fusion"),
    (lambda x: x[5], "the index 5 is out of range for 5 elements"),
    (lambda x: x[0, 0, 0], "too many indices"),
    (lambda x: x[x > 0], "an index is an integer, a slice, None or ..."),
    (lambda x: x[::0], "step cannot be 0"),
    (lambda x: x @ x, "cannot be multiplied by"),
    (lambda x: x[:, :1] @ x, "cannot be multiplied by"),
    (lambda x: ops.concatenate([x, x.T]), "may differ only along axis 0"),
    (lambda x: ops.concatenate([x, x[0]]), "cannot be joined"),
    (lambda x: ops.dynamic_slice(x, (0, 0), (6, 1)), "a box of [6, 1] does not fit in"),
    (lambda x: ops.dynamic_slice(x, (0, 0.5), (1, 1)), "a start is an integer with no axes"),
    (lambda x: ops.dynamic_update_slice(x, x, (0,)), "takes a start for each axis"),
    (lambda x: ops.dynamic_update_slice(x, x > 0, (0, 0)), "must have the dtype of"),
    (lambda x: ops.stack([]), "takes a list of one tensor or more"),
    (lambda x: ops.squeeze(x, 0), "are not all of length 1"),
    (lambda x: ops.pad(x, -1), "has a negative width"),
    (lambda x: ops.pad(x, [(1, 1)] * 3), "gives no pair to each axis"),
    (lambda x: ops.shift(x, (1, 2), 0), "one for each of 1 axes"),
    (lambda x: ops.sliding_window_view(x, 0), "needs a positive size"),
    (lambda x: ops.arange(0, 5, 0), "a constant step other than 0"),
    (lambda x: ops.arange(np.inf), "cannot count"),
    (lambda x: ops.grouped([("sum", x), ("max", x.T)]), "the shapes [5, 19] and [19, 5] differ"),
    (lambda x: ops.grouped([("median", x)]), "with names in"),
    (lambda x: ops.argmax(x, (0, 1)), "an axis must be an integer"),
    (lambda x: ops.maximum(x, 1j), "max does not take complex64"),
    (lambda x: ops.prod(x * 1j), "prod does not take complex64"),
    (lambda x: ops.full((), 1j, float), "1j does not fit in float32"),
    (lambda x: ops.view_as_complex(x), "with a last axis of 2"),
    (lambda x: ops.random.uniform(x, (3,)), "a key is fusion.input"),
    (lambda x: x.fusion.scalar("float32"), "kind is bool, int, float or complex"),
    (lambda x: x.fusion.scalar(int, "T0"), "the name 'T0' is taken"),
    (lambda x: ops.zeros(x.fusion.scalar(float)), "an extent must be an integer, not the float"),
    (lambda x: x if x.fusion.scalar(bool) else -x, "has no value until the call"),
    (lambda x: 1.0, "output takes a TensorView, not float"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[text for _, text in MISTAKES])
def test_a_mistake_while_building(mistake, message):
    with pytest.raises(FusionError, match=re.escape(message)):
        built(lambda _, x: mistake(x), X)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, row: x + row,  # after it has converted one
        lambda x, row: ops.var(row, 2),
        lambda x, row: ops.maximum(x, 1j),
        lambda x, row: x.fusion.input((None, -1), "float32"),
    ],
)
def test_a_failed_operation_leaves_no_trace(mistake):
    def after_the_mistake(_, x, row):
        with pytest.raises(FusionError):
            mistake(x, row)
        return -x

    args = X, np.zeros(3, np.int8)
    assert built(after_the_mistake, *args).to_json() == built(lambda _, x, y: -x, *args).to_json()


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
