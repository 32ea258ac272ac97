"""Compiled fusions on disk: a hit gives what compiling gives, and any change makes a miss."""

import os
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from fusedsl import Fusion, FusionError, FusionGuard, FusionWarning, fuse, ops
from fusedsl.backends import registry
from fusedsl.backends.cpu import elementwise, host
from fusedsl.backends.cpu.runtime import linking, objects
from fusedsl.driver import build, kept_fusions
from fusedsl.frontend import rules
from fusedsl.jaxpr import residuals
from fusedsl.support import cache, faults
from fusedsl_primitives import fingerprint, lowering
from tests.helpers.checking import random
from tests.helpers.planted_faults import fresh, plant
from tests.helpers.processes import files_in

X = random((7, 131))
ANY_POLICY = jax.checkpoint_policies.save_only_these_names()  # a closure
strictly = partial(fuse, strict=True)
pytestmark = pytest.mark.usefixtures("cpu")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FUSEDSL_PROVE", "0")
    monkeypatch.setattr(faults, "FAULTY", set())
    monkeypatch.setattr(
        kept_fusions, "_SOURCES", kept_fusions._sources()
    )  # in case of an edit meanwhile
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The names of the fusions that have gone to the compiler."""
    names, real = [], build.build
    monkeypatch.setattr(build, "build", lambda *a: names.append(a[1].name) or real(*a))
    return names


@pytest.fixture
def hits(compiled):
    """Runs a program as a new process would, checks it, and tells whether it needed no compiler."""

    def run(program, x=X, wrap=strictly):
        compiled.clear()
        jax.clear_caches()
        actual, expected = (jax.jit(fresh(program(w)))(x) for w in (wrap, lambda f: f))
        jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), actual, expected)
        return not compiled

    return run


def softmax(wrap):
    return wrap(fresh(jax.nn.softmax))


def scaled(factor):
    return lambda wrap: wrap(lambda x: 1 / (x * factor))


def summed(axis):
    return lambda wrap: wrap(lambda x: x[:, :7].sum(axis))


def applied(function):
    return lambda wrap: wrap(lambda x: function(x, x[::-1]))


def returned(order):
    return lambda wrap: wrap(lambda x: [x + 1, x * 2][::order])


def looped(factor, steps=3):
    return lambda wrap: wrap(lambda x: lax.scan(lambda c, _: (c * factor, None), x, None, steps)[0])


def picked(index):
    """A long constant, of which one element in the middle differs, behind a custom rule."""
    table = np.ones(X.shape, np.float32)
    table[3, index] = 2

    def program(wrap):
        inner = jax.custom_jvp(lambda x: jax.jit(lambda y: y * table)(x))
        inner.defjvp(lambda primals, tangents: (inner(*primals), tangents[0] * table))
        return wrap(lambda x: jnp.sin(inner(x)))

    return program


def shared(order):
    """Three equal uses of constants, which JAX may pass as arguments, each object once."""
    tables = [np.full(X.shape, value, np.float32) for value in (2, 2, 3, 3)]

    def times(table):
        return jax.checkpoint(jax.jit(lambda x: x * table))

    return lambda wrap: wrap(lambda x: [times(tables[n])(x) for n in order])


def drawn(generator):
    def draw(x):
        return jax.random.bits(jax.random.key(x.argmax(), impl=generator), (9,))

    return lambda wrap: (fuse if wrap is strictly else wrap)(draw)


def with_setting(is_on):
    def draw(x):
        with jax.threefry_partitionable(is_on):
            return jax.random.bits(jax.random.key(x.argmax()), (9,))

    return lambda wrap: (fuse if wrap is strictly else wrap)(draw)


def differentiated(slope):
    """The two differ only in a rule."""
    inner = jax.custom_jvp(jnp.sin)
    inner.defjvp(lambda primals, tangents: (inner(*primals), tangents[0] * slope))
    return lambda wrap: jax.grad(wrap(lambda x: jnp.square(inner(x)).sum()))


CHANGES = {
    "a literal": (scaled, 2.0, 3.0),
    "the sign of a zero": (scaled, 0.0, -0.0),
    "the last bit": (scaled, np.float32(1), np.nextafter(np.float32(1), np.float32(2))),
    "a parameter": (summed, 0, 1),
    "an operation": (applied, lax.max, lax.min),
    "the order of operands": (applied, lax.sub, lambda x, y: lax.sub(y, x)),
    "the order of results": (returned, 1, -1),
    "the body of a loop": (looped, 2.0, 3.0),
    "the length of a loop": (partial(looped, 2.0), 3, 5),
    "one element of a constant": (picked, 64, 65),
    "which constants are one object": (shared, (0, 1, 2, 2), (0, 0, 2, 3)),
    "the generator": (drawn, "threefry2x32", "rbg"),
    "the context of an equation": (with_setting, True, False),
    "a custom derivative": (differentiated, 2.0, 3.0),
}


@pytest.mark.sweep(
    "a literal",
    "the sign of a zero",
    "an operation",
    "the body of a loop",
    "one element of a constant",
    "a custom derivative",
)
@pytest.mark.parametrize("change", CHANGES)
def test_the_result_follows_a_change_of_the_program(change, hits):
    make, old, new = CHANGES[change]
    first, again, other, other_again = (hits(make(value)) for value in (old, old, new, new))
    assert (first, again, other_again) == (False, True, True)
    assert not other or change == "which constants are one object"  # as it is to JAX 0.10


def with_own_gradient(x):
    inner = jax.custom_vjp(jnp.sin)
    inner.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: (cotangent * jnp.cos(x),))
    return inner(x)


def with_own_batching(x):
    inner = jax.custom_batching.custom_vmap(jnp.sin)
    inner.def_vmap(lambda size, is_batched, x: (jnp.sin(x), is_batched[0]))
    return inner(x)


def key_of(x):
    return jax.random.key(x.argmax())


def pooled(x, combine=lax.max, start=-jnp.inf):
    return lax.reduce_window(x, start, combine, (2, 3), (1, 2), "SAME")


COMMON = {
    "a pooling's gradient": jax.grad(lambda x: (pooled(x) + pooled(x, lax.add, 0.0)).sum()),
    "a solver": lambda x: jax.scipy.sparse.linalg.cg(lambda y: 2 * y, x)[0],
    "distributions": lambda x: [f(key_of(x), 2.0) for f in (jax.random.gamma, jax.random.t)],
    "an image": lambda x: jax.image.resize(jnp.pad(x, 1, "reflect"), (5, 9), "linear"),
    "counts": lambda x: (jnp.histogram(x), jnp.unique(x, size=9), jnp.median(x)),
    "attention": lambda x: jax.nn.dot_product_attention(*[x[:, None]] * 3, is_causal=True),
    "activations": lambda x: jax.nn.relu(x) + jax.nn.gelu(x) + jax.nn.softplus(x),
    "special functions": lambda x: jax.scipy.special.ndtr(x) + jnp.i0(x),
    "products": lambda x: jnp.einsum("ij,kj->ik", x, x, precision="highest"),
    "an algorithm": lambda x: jnp.dot(x, x.T, precision=lax.DotAlgorithmPreset.F32_F32_F32),
    "a convolution": lambda x: jnp.convolve(x[0], x[1, :5]),
    "windows": pooled,
    "an own reduction": lambda x: lax.reduce(x, 0.0, lambda a, b: jnp.maximum(a, b) * 1, [1]),
    "orders": lambda x: (jnp.argsort(x), lax.top_k(x, 3), jnp.searchsorted(jnp.sort(x[0]), x[1])),
    "scatters": lambda x: x.at[x.argmax(0)].add(x[:1]).at[0].mul(2).at[1].max(x[2]),
    "scans": lambda x: (jnp.cumsum(x > 0, 1), lax.associative_scan(jnp.maximum, x)),
    "branches": lambda x: lax.switch(x.argmax() % 3, [jnp.sin, jnp.cos, jnp.abs], x),
    "a while loop": lambda x: lax.while_loop(lambda y: y.max() < 99, lambda y: y * 2, x),
    "a scan of trees": lambda x: lax.scan(lambda c, y: ({"a": c["a"] + y}, y), {"a": x[0]}, x),
    "draws": lambda x: (jax.random.normal(key_of(x), (9,)), jax.random.permutation(key_of(x), 9)),
    "a transform": lambda x: jnp.fft.rfft(x[:, :4]),
    "a diagonal": lambda x: jnp.diagonal(x),
    "a transfer": lambda x: jax.device_put(x * 2),
    "a checkpoint": jax.grad(lambda x: jax.checkpoint(jnp.sin, policy=ANY_POLICY)(x).sum()),
    "a custom gradient": with_own_gradient,
    "custom batching": with_own_batching,
    "an inner fusion": lambda x: fuse(jnp.tanh, backend="xla")(x) + 1,
}


@pytest.mark.sweep(
    "attention", "products", "scatters", "a while loop", "draws", "a custom gradient"
)
@pytest.mark.parametrize("name", COMMON)
def test_common_operations_are_kept(name, hits):
    assert [hits(lambda w: w(fresh(COMMON[name])), wrap=fuse) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("x", [X[:5], X.T, X.astype("float16")], ids=["shape", "order", "type"])
def test_other_arguments_miss(x, hits):
    assert [hits(applied(lax.max), given) for given in (X, X, x)] == [False, True, False]


def test_other_options_miss_and_strict_still_raises(hits):
    def with_sort(wrap):
        return wrap(lambda x: jnp.sort(x) * 2)

    wraps = [fuse, fuse, partial(fuse, backend="xla")]
    assert [hits(with_sort, wrap=wrap) for wrap in wraps] == [False, True, False]
    with pytest.raises(FusionError, match="strict"):
        hits(with_sort)


def on_other_host(monkeypatch, **facts):
    other = host.Host(**vars(host.host()) | facts)
    monkeypatch.setattr(host, "host", lambda: other)


def with_release(monkeypatch, library):
    real = cache.release
    monkeypatch.setattr(cache, "release", lambda name: "99" if name == library else real(name))


def with_other_site(monkeypatch):
    real = lowering.site_of
    monkeypatch.setattr(lowering, "site_of", lambda *a: real(*a)._replace(card="another"))


SURROUNDINGS = {
    "cores": partial(on_other_host, cores=99),
    "first cache": partial(on_other_host, l1_bytes=1),
    "second cache": partial(on_other_host, l2_bytes=1),
    "features": partial(on_other_host, features=frozenset()),
    "site": with_other_site,
    "jax": lambda patch: patch.setattr("jax.__version__", "99"),
    "jaxlib": lambda patch: patch.setattr("jaxlib.version.__version__", "99"),
    **{x: partial(with_release, library=x) for x in ("fusedsl", "llvmlite", "sympy", "islpy")},
}


@pytest.mark.sweep("cores", "features", "jax", "fusedsl")
@pytest.mark.parametrize("change", SURROUNDINGS)
def test_other_surroundings_miss(change, hits, monkeypatch):
    monkeypatch.setattr(kept_fusions, "_software", kept_fusions._software.__wrapped__)
    assert [hits(softmax) for _ in range(2)] == [False, True]
    SURROUNDINGS[change](monkeypatch)
    assert not hits(softmax)


def test_a_setting_of_jax_misses_unless_it_is_idle(hits):
    assert not hits(softmax)
    with jax.explain_cache_misses(True):
        assert hits(softmax)
    with jax.default_matmul_precision("highest"):
        assert not hits(softmax)


def test_fences_follow_the_caller():
    def text(is_updated):
        def caller(x, y):
            shifted = strictly(lambda x: jnp.exp(x))(x)
            return shifted, y.at[2:].set(y[:-2] * 2) if is_updated else y

        return jax.jit(caller).lower(X, X).as_text()

    assert ["inlineable" in text(x) for x in (False, True, False)] == [False, True, False]


def layers(x):
    with jax.named_scope("inner"):
        y = lax.fori_loop(0, 3, lambda _, y: jax.nn.softmax(y * 1.5), x)
    return jnp.sort(y.at[2:].set(y[:-2] * 2)), jnp.where(y > 0, y, x).reshape(-1)


def test_xla_gets_the_same_program_and_lines_with_or_without_the_cache(
    compiled, monkeypatch, loops_in_xla
):
    x, texts = random((129, 131)), []
    for where in (os.environ["FUSEDSL_CACHE"],) * 2 + ("off",):
        monkeypatch.setenv("FUSEDSL_CACHE", where)
        compiled.clear()
        jax.clear_caches()
        lowered = jax.jit(jax.named_scope("outer")(fuse(fresh(layers)))).lower(x)
        texts.append((bool(compiled), lowered.as_text(debug_info=True)))
    (is_cold, cold), (is_warm_too, warm), (_, without) = texts
    assert is_cold and not is_warm_too and cold == warm
    assert "custom_call @fusedsl_" in warm and "outer/inner" in warm
    places = r'loc\(("[^"]*"(?::\d+)?)'
    assert set(re.findall(places, warm)) == set(re.findall(places, without))


def test_moved_lines_are_not_stale():
    def lines_of(blank_lines):
        source = "\n" * blank_lines + "def f(x):\n    return jnp.sort(x)"
        exec(compile(source, "moved.py", "exec"), names := {"jnp": jnp})
        text = jax.jit(fuse(names["f"])).lower(X).as_text(debug_info=True)
        return set(re.findall(r'"moved.py":(\d+)', text))

    assert [lines_of(n) for n in (0, 0, 5)] == [{"2"}, {"2"}, {"7"}]


def own_primitive(factor):
    """It is named like one of JAX's, and only its lowering tells two of them apart."""
    primitive = Primitive("sin")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: x * factor, multiple_results=False))
    return lambda x: primitive.bind(x)


def callback(factor):
    return lambda x: jax.pure_callback(lambda y: y * np.float32(factor), X, x)


def library_call(factor):
    return lambda x: jnp.linalg.cholesky(jnp.eye(9) * factor * x.max())


@pytest.mark.parametrize("make", [own_primitive, callback, library_call])
def test_code_that_a_key_cannot_see_is_not_kept(make, hits, folder):
    for factor in (2, 2, 3):
        assert not hits(lambda wrap: wrap(make(factor)), wrap=fuse)  # noqa: B023
    assert files_in(folder / "fusions") == []


def test_passes_run_every_time(hits):
    seen = []
    wrap = partial(strictly, passes=[lambda fusion: seen.append(fusion) or fusion])
    assert [hits(softmax, wrap=wrap) for _ in range(2)] == [False, False] and len(seen) == 2


def test_a_schedule_by_hand_is_not_kept(folder):
    with FusionGuard(Fusion()) as fusion:
        fusion.output(y := ops.exp(fusion.input(X.shape, "float32")))
    y.split(1, 16)
    np.testing.assert_allclose(strictly(fusion)(X), np.exp(X), rtol=1e-6)
    assert files_in(folder / "fusions") == []


def test_tuning_is_left_to_its_own_store(hits):
    assert [hits(softmax, wrap=partial(strictly, autotune=True)) for _ in range(2)] == [
        False,
        False,
    ]


@pytest.mark.parametrize("switch", ["FUSEDSL_PROVE", "FUSEDSL_CHECK"])
def test_a_switch_that_checks_gets_no_kept_fusion(switch, hits, monkeypatch):
    assert [hits(softmax) for _ in range(2)] == [False, True]
    monkeypatch.setenv(switch, "1")
    assert [hits(softmax) for _ in range(2)] == [False, False]


def test_nothing_is_kept_after_an_internal_error(folder, monkeypatch):
    plant(monkeypatch, registry.Backend, "emit")
    fused, x = fuse(fresh(jax.nn.softmax)), random((129, 131))
    with pytest.warns(FusionWarning, match="internal error"):
        fused(x)
    jax.jit(lambda x: fused(x) + 1)(x)  # which finds the program in memory, and does not warn
    assert files_in(folder / "fusions") == []


def test_nothing_is_kept_after_an_edit_of_the_compiler(hits, folder, monkeypatch):
    kept_fusions._software()
    monkeypatch.setattr(kept_fusions, "_sources", lambda: kept_fusions._SOURCES[1:])
    assert not hits(softmax) and files_in(folder / "fusions") == []


DAMAGES = {
    "empty": lambda path, _: path.write_bytes(b""),
    "cut short": lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
    "one byte": lambda path, _: path.write_bytes(path.read_bytes().replace(b"main", b"mein")),
    "another's": lambda path, other: path.write_bytes(other.read_bytes()),
    "anyone may write it": lambda path, _: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_compiled_again_and_mended(damage, hits, folder):
    hits(scaled(2.0))
    [own] = files_in(folder / "fusions")
    hits(scaled(3.0))
    [other] = set(files_in(folder / "fusions")) - {own}
    DAMAGES[damage](own, other)
    assert [hits(scaled(2.0)) for _ in range(2)] == [False, True]


def test_an_entry_whose_kernels_are_gone_is_compiled_again(hits, monkeypatch):
    assert not hits(scaled(5.25))
    monkeypatch.setattr(linking, "TARGETS", {})
    monkeypatch.setattr(objects.Store, "read", without_kernels(cache.Store.read))
    assert not hits(scaled(5.25))


def without_kernels(read):
    return lambda store, key: None if store is objects.STORE else read(store, key)


def test_what_a_gradient_saves_is_chosen_once(hits, monkeypatch):
    cuts, real = [], residuals.choose_saved
    monkeypatch.setattr(residuals, "choose_saved", lambda *a: cuts.append(a) or real(*a))

    def gradient(function):
        return lambda wrap: jax.grad(wrap(lambda x: function(x * x).sum()))

    assert [hits(gradient(f)) for f in (jnp.sin, jnp.sin, jnp.exp)] == [False, True, False]
    assert len(cuts) == 2


def test_values_that_print_alike_have_different_fingerprints():
    quiet, loud = np.array([0x7FC00000, 0x7FC00001], np.uint32).view(np.float32)
    values = [1, True, 1.0, "1", None, (), ((),), quiet, loud, np.zeros(2), np.zeros((1, 2))]
    values += [np.dtype("bfloat16"), np.dtype("float16"), np.zeros(2, "i8"), ("a", "b"), ("a,b",)]
    assert len({fingerprint(value) for value in values} - {None}) == len(values)


@pytest.mark.parametrize(
    "value",
    [
        object(),
        Primitive("sin"),
        len,
        lambda: 0,
        partial(jnp.sin),
        np.array([None]),
        np.zeros(1 << 20),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_taken_apart_has_no_fingerprint(value):
    assert fingerprint([value]) is None


@pytest.mark.parametrize("table", ["importer", "back end"])
def test_a_rule_of_the_users_is_neither_passed_over_nor_kept(table, hits, folder, monkeypatch):
    program = applied(lax.add)
    assert [hits(program), hits(program)] == [False, True]
    kept = files_in(folder / "fusions")
    if table == "importer":
        monkeypatch.setitem(rules.RULES, "add", lambda x, y: y + x)
    else:
        monkeypatch.setitem(elementwise.RULES, "xor", elementwise._exact(lambda x, y: y ^ x))
    assert [hits(program), hits(scaled(7))] == [False, False]
    assert files_in(folder / "fusions") == kept
