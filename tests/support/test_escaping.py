"""Names and paths reach LLVM, HLO, Pallas, Graphviz and the terminal only as escaped text."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, explain, fuse, ops
from tests.helpers.checking import random

HOSTILE = 'a"; }\n\\\0\r\x1b[2J[/red]:smile:<b>&lt;%s{0}@größe\u202e\ud800/../'
NAMES = [HOSTILE, "", "n" * 100_000, "program", "llvm.exp.f32", "0"]
X = random((3, 5), "int32")
SYMBOL = re.compile(r"fusedsl_\w{1,140}", re.ASCII)
DOT_STRING = r'"(?:[^"\\]|\\["\\])*"'
DOT_LINE = re.compile(
    rf"digraph {DOT_STRING} {{|}}| +\w+ -> \w+( \[style=dashed\])?;"
    rf"| +\w+ \[(shape=box, peripheries=\d, )?label={DOT_STRING}\];"
)

each_name = pytest.mark.parametrize("name", NAMES, ids=lambda name: ascii(name[:8]))


def named(name, file="model.py"):
    namespace = {"jnp": jnp}
    exec(compile("def f(x): return x * 3 + x.max(0)", "model.py", "exec"), namespace)
    function = namespace["f"]
    function.__code__ = function.__code__.replace(co_filename=file)
    function.__name__ = function.__qualname__ = name
    return function


def by_hand(name):
    with FusionGuard(Fusion(name)) as fusion:
        x = fusion.input(X.shape, X.dtype)
        fusion.output(x * 3 + ops.max(x, 0))
    return fusion


def check_runs(fused):
    np.testing.assert_array_equal(fused(X), X * 3 + X.max(0))
    report = explain(fused, X)
    assert report.kernels and all(SYMBOL.fullmatch(kernel.name) for kernel in report.kernels)
    check_printable(repr(report))


def check_printable(text):
    assert all(line.isprintable() and len(line) < 8000 for line in text.split("\n"))


def check_drawn(fusion):
    check_printable(fusion.to_dot())
    assert all(DOT_LINE.fullmatch(line) for line in fusion.to_dot().split("\n"))
    assert "&lt;" not in fusion.to_dot()


@each_name
def test_a_function(cpu, name):
    fused = cpu.fuse(named(name))
    check_runs(fused)
    lowered = jax.jit(lambda x: fused(x)).lower(X)
    assert "smile:" not in lowered.as_text(debug_info=True) + lowered.compile().as_text()


@pytest.mark.parametrize("name", NAMES[:3], ids=["hostile", "empty", "long"])
def test_a_fusion_by_every_route(backend, name):
    fusion = Fusion.from_json(by_hand(name).to_json())
    assert fusion.name == name
    [part] = fusion.segment()
    for each in (fusion, part, fusion.scheduled(backend=backend.name)):
        check_runs(backend.fuse(each))
        check_drawn(each)
        check_printable(str(each))
        assert len(str(each).split("\n")) == len(each.exprs()) + 2


def test_siblings_and_tuning(cpu, small_machine, capsys):
    def scale(*xs):
        return [x * 3 for x in xs]

    scale.__name__, xs = HOSTILE, [random((2000 + n,), "int32") for n in range(4)]
    assert cpu.schedulers(scale, *xs) == ["siblings"]
    cpu.check_exact(scale, *xs)
    np.testing.assert_array_equal(fuse(scale, strict=True, autotune=True)(xs[0])[0], xs[0] * 3)
    printed = capsys.readouterr().err
    assert SYMBOL.search(printed) and "[/red]" not in printed and "\0" not in printed


def test_a_source_file(backend):
    folder = HOSTILE.replace("\ud800", "")  # which JAX itself cannot take
    function = named("f", file=f"{folder}\x1b[2J[red]:smile:")
    check_runs(backend.fuse(function))
    report = explain(fuse(function), X)
    assert "[/red]" in report.fallbacks[0].location and "\\x1b[2J[red]:smile:" in repr(report)
    check_printable(repr(report))


def test_a_tensor(backend):
    fusion = by_hand("f")
    fusion.inputs[0].name, fusion.outputs[0].name = "node", HOSTILE.replace(".", "")
    fusion.outputs[0].split(0, 2)
    check_runs(backend.fuse(fusion))
    check_drawn(fusion)
    check_printable(str(fusion))
    with pytest.raises(FusionError, match="'node'"):
        fusion.to_json()


@pytest.mark.parametrize("name", [HOSTILE, "", "T0", "e0", "i0", "split0"], ids=ascii)
def test_a_scalar_needs_an_identifier_of_its_own(name):
    with FusionGuard(Fusion()) as fusion:
        fusion.output(fusion.input((), "float32") * fusion.scalar(float, "größe"))
        with pytest.raises(FusionError, match="name"):
            fusion.scalar(float, name)
    text = fusion.to_json()
    assert fuse(Fusion.from_json(text))(np.float32(2), größe=3.0) == 6
    with pytest.raises(FusionError, match="the name"):
        Fusion.from_json(text.replace(json.dumps("größe"), json.dumps(name)))
