"""What the compiler's tests share: back ends to run on, references, and comparisons with them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Literal

from fusedsl import explain, fuse
from fusedsl.backends.gpu.cards import has_triton
from fusedsl.backends.registry import choose_backend
from fusedsl.options import Options
from fusedsl_primitives import find_card

FEW_ULP = 4

needs_triton = pytest.mark.skipif(not has_triton(), reason="this JAX has no Triton back end")


def needs_interpreter(name):
    """Tells whether this machine lacks a card that the GPU back end `name` serves."""
    has_gpu = jax.default_backend() == "gpu"
    return not (has_gpu and choose_backend(Options(name), "gpu", find_card(jax.devices())))


@dataclasses.dataclass(frozen=True)
class Backend:
    """What the `backend` fixture gives."""

    name: str
    interpret: bool = False

    def fuse(self, fn, strict=True):
        return fuse(fn, backend=self.name, interpret=self.interpret, strict=strict)

    def explain(self, fn, *args):
        return explain(self.fuse(fn), *args)

    def schedulers(self, fn, *args):
        return [kernel.scheduler for kernel in self.explain(fn, *args).kernels]

    def check_exact(self, fn, *args):
        """Fused and strict, `fn` gives the bits that it gives one operation at a time."""
        assert_same_bits(self.fuse(fn)(*args), op_by_op(fn, *args))

    def check(self, fn, *args, scale=0.0):
        """Fused and strict, `fn` keeps the numerical promise."""
        assert_keeps_promise(self.fuse(fn)(*args), fn, *args, scale=scale)


def random(shape, dtype="float32", seed=0):
    """Standard normal floats, integers from the whole of their range, or fair booleans."""
    generator, dtype = np.random.default_rng([seed, *shape]), jnp.dtype(dtype)
    if is_float(dtype):
        drawn_as = np.float64 if dtype == np.float64 else np.float32
        return generator.standard_normal(shape, drawn_as).astype(dtype)
    low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return generator.integers(low, high, shape, dtype, endpoint=True)


def shaped(shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def is_float(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


def counted_kernels(report):
    """The kernels that a budget counts: those that move at least 5% of the largest one's bytes."""
    largest = max((kernel.bytes_moved for kernel in report.kernels), default=0)
    return [kernel for kernel in report.kernels if kernel.bytes_moved >= 0.05 * largest]


def op_by_op(fn, *args):
    with jax.disable_jit():
        return fn(*jax.tree.map(lambda x: jnp.asarray(x) if type(x) is np.ndarray else x, args))


def in_float64(fn, *args):
    """The leaves of `fn(*args)`, with every float in it widened, even those it narrows itself."""
    traced = jax.make_jaxpr(fn)(*args)
    with jax.enable_x64():
        return [np.asarray(x) for x in _run_widened(traced, jax.tree.leaves(args))]


def _run_widened(closed, args):
    jaxpr = getattr(closed, "jaxpr", closed)
    given = [*getattr(closed, "consts", ()), *args]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom):
        value = np.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]
        return jnp.asarray(value, np.float64) if is_float(atom.aval.dtype) else value

    last_reader = {id(atom): eqn for eqn in jaxpr.eqns for atom in eqn.invars}
    last_reader |= dict.fromkeys(map(id, jaxpr.outvars))
    for eqn in jaxpr.eqns:
        results = _bind_widened(eqn.primitive, list(map(read, eqn.invars)), eqn.params)
        values.update(zip(eqn.outvars, results, strict=True))
        for atom in eqn.invars:  # a long chain would not fit in memory
            if not isinstance(atom, Literal) and last_reader[id(atom)] is eqn:
                values.pop(atom, None)
    return list(map(read, jaxpr.outvars))


def _bind_widened(primitive, operands, params):
    if (inner := params.get("jaxpr", params.get("call_jaxpr"))) is not None:
        return _run_widened(inner, operands)
    if primitive is lax.scatter_add_p:  # its parameters hold a jaxpr of the narrow type
        return [lax.scatter_add(*operands, params["dimension_numbers"], mode=params["mode"])]
    wide = {
        name: np.dtype(np.float64) if isinstance(value, np.dtype) and is_float(value) else value
        for name, value in params.items()
    }
    results = primitive.bind(*operands, **wide)
    return results if primitive.multiple_results else [results]


def _paired_leaves(actual, expected):
    def types(tree):
        return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)

    assert types(actual) == types(expected), f"{types(actual)} is not {types(expected)}"
    leaves = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return [(np.asarray(a), np.asarray(b)) for a, b in leaves]


def assert_same_bits(actual, expected):
    """Equal types, shapes and values. The two zeros differ, and all NaNs are alike."""
    for number, (a, b) in enumerate(_paired_leaves(actual, expected)):
        if is_float(a.dtype):
            a, b = a.astype(np.float64), b.astype(np.float64)
            signs = [np.signbit(x) & (a == 0) & (b == 0) for x in (a, b)]
            np.testing.assert_array_equal(*signs, f"the signs of the zeros in result {number}")
        np.testing.assert_array_equal(a, b, f"result {number}")


def assert_keeps_promise(actual, fn, *args, scale=0.0):
    """`actual` is as near to `fn` in float64 as twice op-by-op JAX's error, or a few ulp.

    An error counts relative to its element plus a typical one. Where few results are left after
    much cancellation, none is typical: `scale` then gives the size of what cancelled.
    """
    pairs = _paired_leaves(actual, op_by_op(fn, *args))
    for number, ((ours, jaxs), exact) in enumerate(zip(pairs, in_float64(fn, *args), strict=True)):
        if not is_float(ours.dtype):
            np.testing.assert_array_equal(ours, jaxs, f"result {number}")
            continue
        few_ulp = FEW_ULP * float(jnp.finfo(ours.dtype).eps)
        ours, jaxs = ours.astype(np.float64), jaxs.astype(np.float64)
        finite = np.isfinite(jaxs) & np.isfinite(exact)
        if not finite.all():
            special = ~np.isfinite(jaxs)
            np.testing.assert_array_equal(ours[special], jaxs[special], f"result {number}")
            ours, jaxs, exact = ours[finite], jaxs[finite], exact[finite]
        if exact.size:
            size = np.abs(exact) + max(np.abs(exact).mean(), scale, np.finfo(np.float64).tiny)
            error, jaxs_error = (np.max(np.abs(x - exact) / size) for x in (ours, jaxs))
            assert error <= max(2 * jaxs_error, few_ulp), (
                f"result {number} is off by {error:.2e}, JAX's by {jaxs_error:.2e}"
            )


def assert_steps_keep_promise(fused_step, step, draws):
    """Over several draws of the arguments: the worst of a few sums varies twofold, also JAX's."""

    def on_each(function):
        return lambda draws: jax.tree.map(lambda *xs: jnp.stack(xs), *(function(*d) for d in draws))

    assert_keeps_promise(on_each(fused_step)(draws), on_each(step), draws)
