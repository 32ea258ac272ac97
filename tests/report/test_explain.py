"""`explain` and its report."""

import inspect
import re

import flax.linen
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive

from fusedsl import FusionError, explain, fuse
from fusedsl import __main__ as command
from tests.helpers.checking import assert_keeps_promise, needs_triton, random, shaped
from tests.helpers.processes import finish, start

X = jax.ShapeDtypeStruct((37, 53), jnp.float32)
SCALE = jax.ShapeDtypeStruct((53,), jnp.float32)
X_BYTES, SCALE_BYTES = 4 * X.size, 4 * SCALE.size


@fuse(strict=True)
def rms_norm(x, scale, eps=1e-6):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * scale


def test_a_fused_function():
    report = explain(rms_norm, X, scale=jnp.ones(53), eps=1e-5)
    (kernel,) = report.kernels
    assert kernel.name.startswith("fusedsl_rms_norm")
    assert not report.fallbacks
    assert report.minimum_bytes == 2 * X_BYTES + SCALE_BYTES + 4  # `eps` is traced
    assert report.bytes_moved == kernel.bytes_moved >= report.minimum_bytes
    for text in (kernel.name, kernel.scheduler, kernel.backend, f"{kernel.bytes_moved:,}"):
        assert text in str(report)


def test_a_training_step_has_forward_and_backward_kernels():
    step = jax.jit(jax.grad(lambda x, scale: rms_norm(x, scale).sum()))
    report = explain(step, X, SCALE)
    assert report.fusions == ["rms_norm_forward", "rms_norm_backward"]
    assert report.kernels[0].name.startswith("fusedsl_rms_norm_forward")
    assert report.kernels[-1].name.startswith("fusedsl_rms_norm_backward")


def test_fusions_inside_loops_are_found():
    def repeated(x, scale):
        return lax.fori_loop(0, 3, lambda _, y: rms_norm(y, scale), x)

    assert explain(repeated, X, SCALE).fusions == ["rms_norm"]


def test_dead_fusions_and_outputs_are_dropped():
    pair = fuse(lambda x, scale: (jnp.exp(x), scale * 2), strict=True)
    report = explain(lambda x, scale: (rms_norm(x, scale), pair(x, scale))[1][1], X, SCALE)
    assert len(report.kernels) == 1
    assert report.minimum_bytes == 2 * SCALE_BYTES


def test_a_fallback_has_its_operation_reason_and_line():
    @fuse
    def factor(x):
        return lax.linalg.cholesky(x, symmetrize_input=False)

    report = explain(factor, jnp.eye(9))
    (fallback,) = [f for f in report.fallbacks if "cholesky" in f.op]
    assert fallback.reason
    assert f"test_explain.py:{inspect.getsourcelines(factor)[1] + 2}" in fallback.location
    assert "cholesky" in str(report)


def test_it_runs_nothing():
    calls = []

    @fuse
    def noisy(x):
        jax.debug.callback(calls.append, x)
        return x + 1

    assert explain(noisy, jnp.ones(3)).fusions == ["noisy"]
    jax.effects_barrier()
    assert not calls


def test_a_function_without_fusions_says_so():
    report = explain(jnp.sin, X)
    assert (report.kernels, report.fallbacks, report.bytes_moved) == ([], [], 0)
    assert "sin calls no fused function" in str(report)


def test_text_is_not_markup():
    primitive = Primitive("[/red] f32[b] :smile:")
    primitive.def_abstract_eval(lambda x: x)
    assert primitive.name in str(explain(fuse(lambda x: primitive.bind(x)), X))


def test_errors():
    with pytest.raises(FusionError, match="takes a function"):
        explain(X)
    with pytest.raises(FusionError, match="cholesky"):
        explain(fuse(jnp.linalg.cholesky, strict=True), jnp.eye(9))


LARGE = shaped((4096, 1024))


def line_of(function, offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def test_each_call_of_a_shared_kernel_has_its_own_lines():
    def twice(x):
        x = lax.optimization_barrier(jax.nn.softmax(x))
        return jax.nn.softmax(x)

    first, second = explain(fuse(twice), LARGE).kernels
    assert first.name == second.name
    assert (first.lines, second.lines) == ([line_of(twice, 1)], [line_of(twice, 2)])
    assert [first.minimum_bytes, first.bytes_moved] == [4 * LARGE.size, 8 * LARGE.size]


def test_a_line_in_a_library_gives_way_to_the_users():
    def normalized(x):
        return flax.linen.LayerNorm(use_bias=False, use_scale=False).apply({}, x)

    assert explain(fuse(normalized), LARGE).kernels[0].lines == [line_of(normalized, 1)]


@pytest.mark.parametrize(
    ("backend", "in_source"),
    [
        ("cpu", "define internal void"),
        pytest.param("triton", "pallas_call", marks=needs_triton),
        ("mosaic", "ld.global"),
    ],
)
def test_every_stage_is_an_attribute_on_any_back_end(backend, in_source):
    by_option = explain(fuse(rms_norm.__wrapped__, backend=backend), LARGE, shaped((1024,)))
    report = explain(rms_norm, LARGE, shaped((1024,))).on(backend)
    assert report.kernels == by_option.kernels
    [kernel] = report.kernels
    assert (kernel.backend, kernel.scheduler) == (backend, "normalization")
    assert re.fullmatch(r"[\d,]+ programs, tiles of [\dx]+", kernel.tiling)
    assert "rsqrt(" in str(kernel.fusion) and "'grid')" in kernel.schedule
    assert kernel.ir.startswith("kernel(") and in_source in kernel.source


def test_a_kernels_fusion_can_be_called():
    args = random(X.shape), random(SCALE.shape)
    [kernel] = explain(rms_norm, *args).kernels
    assert_keeps_promise(fuse(kernel.fusion, strict=True)(*args), rms_norm.__wrapped__, *args)


def test_siblings_show_all_their_members():
    leaves = [shaped((300, 300 + n)) for n in range(4)]
    [kernel] = explain(fuse(lambda xs: list(map(jnp.tanh, xs)), strict=True), leaves).kernels
    assert kernel.ir.count("kernel(") == len(kernel.fusion.outputs) == 4
    assert kernel.minimum_bytes == kernel.bytes_moved


def updated(x):
    new = x.at[:8].set(jnp.tanh(x[8:16]))
    return new, new.sum(1)


CUTS = {
    "second step": lambda x: x.sum(),
    "has to end before": lambda x: x / x.sum(),
    "in another order": lambda x: x * jnp.roll(x.sum(1, keepdims=True), 1),
    "many tiles of a matrix product": lambda x: jax.nn.softmax(x) @ jnp.tanh(x).T,
    "XLA runs sort between them": lambda x: (y := jax.nn.softmax(x)) * jnp.tanh(jnp.sort(y)),
    "update in place": updated,
}


@pytest.mark.parametrize("reason", CUTS)
def test_a_cut_has_a_reason_a_line_and_a_remedy(reason):
    report = explain(fuse(CUTS[reason], strict="sort" not in reason), LARGE)
    cut = next((cut for cut in report.cuts if reason in cut.reason), None)
    assert cut, report
    assert {cut.producer, cut.consumer} <= {kernel.name for kernel in report.kernels}
    assert cut.location.startswith(__file__) and cut.remedy and cut.nbytes
    assert reason in " ".join(str(report).split())


def test_following_a_remedy_removes_the_cut():
    def apart(x):
        return rms_norm(rms_norm(x, x[0]), x[1])

    [cut] = explain(apart, LARGE).cuts
    assert (cut.producer, cut.nbytes) == ("rms_norm", 4 * LARGE.size) and "@fuse" in cut.remedy
    assert not explain(fuse(apart), LARGE).cuts
    assert not explain(fuse(lambda x: x / x.sum(1, keepdims=True)), LARGE).cuts


def test_every_fallback_has_a_remedy():
    def varied(x):
        spread = x.at[x[0].astype(int)].add(1.0)
        return jnp.fft.fft(spread).real, jnp.sort(x) @ x.T, x[0, :3] + 1, x.view(jnp.int8)

    fallbacks = explain(fuse(varied), LARGE).fallbacks
    assert len({fallback.reason for fallback in fallbacks}) >= 5
    assert all(fallback.remedy for fallback in fallbacks)


def gated(x):
    peak = x.max(-1, keepdims=True)
    return jnp.tanh(x - peak)


@pytest.mark.parametrize("looped", [False, True])
def test_what_a_gradient_saves_and_recomputes(looped):
    def loss(x):
        step = fuse(gated, strict=True)
        return (lax.fori_loop(0, 2, lambda _, y: step(y), x) if looped else step(x)).sum()

    report = explain(jax.value_and_grad(loss), LARGE)
    [gradient] = report.gradients
    assert gradient.fusion == "gated_backward" and not report.cuts
    assert ("reduce_max", line_of(gated, 1)) in {(x.op, x.location) for x in gradient.saved}
    assert ("tanh", line_of(gated, 2)) in {(x.op, x.location) for x in gradient.recomputed}
    assert sum(x.nbytes for x in gradient.saved) < LARGE.size


def test_it_prints_in_80_columns_and_once_for_equal_calls():
    def a_model_with_a_rather_long_name_as_some_have(x):
        for _ in range(30):
            x = jnp.sort(rms_norm(x, x[0]) @ x[:1024])
        return x.sum()

    fused = fuse(a_model_with_a_rather_long_name_as_some_have)
    lines = str(explain(jax.grad(fused), LARGE)).splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) < 120
    assert any(re.search(r"\((29|30) calls\)|\((29|30)$", line) for line in lines)


def test_kernels_are_timed_on_request(cpu, monkeypatch):
    monkeypatch.setattr("fusedsl.report.timing.COPIED_BYTES", 1 << 20)
    report = explain(jax.grad(lambda *args: rms_norm(*args).sum(), (0, 1)), X, SCALE)
    timed = report.timed()
    assert report.timing is None and timed.timing.bytes_per_second > 0
    assert [time.kernel for time in timed.timing.kernels] == report.kernels
    assert all(time.seconds > 0 and time.jit_seconds > 0 for time in timed.timing.kernels)
    assert "x jit" in str(timed) and "of the bandwidth" in timed.to_html()


def test_only_a_device_is_timed():
    with pytest.raises(FusionError, match="interpreter's time"):
        explain(fuse(jnp.exp, strict=True, interpret=True), shaped((8, 128))).timed()
    if jax.default_backend() != "gpu":
        with pytest.raises(FusionError, match="this machine has none"):
            explain(rms_norm, LARGE, shaped((1024,))).on("triton").timed()


def test_the_command_checks_each_back_end():
    [output] = finish(start("-m", "fusedsl"))
    assert f"jax {jax.__version__}" in output and "Devices: " in output
    assert re.findall(r"(\w+): works", output) == ["cpu", "triton", "mosaic"]


def test_the_command_reports_a_back_end_that_fails(monkeypatch, capsys):
    monkeypatch.setattr(command, "BACKENDS", ["cpu"])
    monkeypatch.setattr(command, "fuse", lambda *_, **__: jnp.exp)
    assert command.main() == 1 and "cpu: FAILS" in capsys.readouterr().out


def test_a_loop_in_a_kernel_shows_its_steps_and_its_strategy():
    def looped(xs):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, xs[0], xs)[1].sum(1)

    report = explain(jax.grad(lambda xs: fuse(looped)(xs).sum()), shaped((300, 1000)))
    assert report.fusions == ["looped_forward", "looped_backward"]
    for text in (repr(report), report.to_html()):
        assert "loop_in_lanes" in text and "a scan of 300 steps; 1,000 independent" in text
    assert [len(gradient.saved) for gradient in report.gradients] == [1]
    assert 0 < report.minimum_bytes <= report.bytes_moved
    assert len(report.timed().timing.kernels) == len(report.kernels)


def test_a_while_loop_is_not_run_on_made_up_arguments():
    halved = fuse(lambda x: jax.lax.while_loop(lambda x: x != 1, lambda x: x / 2, x), strict=True)
    assert "not timed" in repr(explain(halved, shaped(())).timed())


def test_a_loop_of_xla_cuts_kernels_apart(loops_in_xla):
    def looped(x):
        inner = jax.lax.fori_loop(0, 5, lambda _, y: jax.nn.softmax(y), jax.nn.softmax(x))
        return jax.nn.softmax(inner)

    report = explain(fuse(looped), LARGE)
    assert [(cut.producer, cut.consumer, cut.nbytes) for cut in report.cuts] == [
        ("fusedsl_looped_0", "scan", 4 * LARGE.size),
        ("scan", "fusedsl_looped_0", 4 * LARGE.size),
    ]
    assert "Python loop" in report.to_html()


def test_a_loop_saves_every_step(loops_in_xla):
    def step(h, x):
        h = jnp.tanh(h + x)
        return h / jnp.sum(h * h, -1, keepdims=True), None

    looped = fuse(lambda xs: jax.lax.scan(step, xs[0], xs)[0].sum())
    whole, body = explain(jax.grad(looped), shaped((100, 256, 512))).gradients
    saved = [sum(value.nbytes for value in gradient.saved) for gradient in (whole, body)]
    assert saved[0] == 100 * saved[1] >= 100 * 256 * 512 * 4


def test_only_derivatives_are_gradients():
    def hyperbolic_tangent(x):
        return jax.nn.softmax(x)

    fused = fuse(hyperbolic_tangent)
    assert not explain(fused, LARGE).gradients
    twice = jax.grad(lambda x: (jax.grad(lambda y: (fused(y) ** 2).sum())(x) ** 2).sum())
    assert not [cut for cut in explain(twice, LARGE).cuts if "@fuse" in cut.remedy]
    [cut] = explain(lambda x: fused(fused(x) * 2), LARGE).cuts
    assert "@fuse" in cut.remedy


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (lambda x: jax.nn.softmax(x[64:128]), 128),
        (lambda x: (x * 2 + x) * x - 1, 2 * 4096),  # left to XLA
    ],
)
def test_bytes_count_only_what_is_touched(function, rows):
    report = explain(fuse(function), LARGE)
    assert report.minimum_bytes == rows * 4096 == pytest.approx(report.bytes_moved, rel=0.001)


def test_rows_that_are_read_twice_are_noted():
    [long], [short] = (explain(fuse(jax.nn.softmax), shaped((2, n))).kernels for n in (2**24, 9999))
    assert "read again" in long.note and not short.note


def test_a_reason_by_choice_does_not_hide_a_hard_one():
    report = explain(fuse(lambda z: z * z + z), shaped((256, 256), "complex64"))
    assert {x.reason for x in report.fallbacks} == {"kernels do not compute with complex64"}


def test_what_an_update_needs_of_its_own_array_comes_first():
    [cut] = explain(fuse(lambda x: x.at[1:5].set(jnp.exp(x[:4])), strict=True), LARGE).cuts
    assert "update in place" in cut.reason
