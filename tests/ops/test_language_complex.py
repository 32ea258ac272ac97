"""Complex numbers in Fusions that are built by hand, against numpy in double precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusedsl import Fusion, FusionError, FusionGuard, explain, fuse, ops
from tests.helpers.built_fusions import built, in_jax
from tests.helpers.checking import FEW_ULP, random

Z = (random((5, 19)) + 1j * random((5, 19), seed=1)).astype(np.complex64)
W = (random((19,)) + 1j * random((19,), seed=1)).astype(np.complex64)

GROUPS = {
    "arithmetic": lambda np_, z, w: (z + w, 2 - z, z * w, z / w, 1j / z, -z, z * z.real, z**3),
    "parts": lambda np_, z, w: (z.real, z.imag, z.conj(), abs(z), np_.angle(z), z.astype(bool)),
    "functions": lambda np_, z, w: [
        getattr(np_, name)(z) for name in ["exp", "log", "sqrt", "sin", "cos", "sinh", "cosh"]
    ],
    "choices": lambda np_, z, w: (z == z[1], z != z[1], np_.where(z.real > 0, z, w), np_.isnan(z)),
    "reductions": lambda np_, z, w: (z.sum(0), z.mean(), z.var(1), z @ w),
    "views": lambda np_, z, w: (z.T[::-2], np_.pad(w, 1), np_.stack([w, w.real]), z.reshape(-1)),
    "pairs": lambda np_, z, w: (np_.view_as_real(z), np_.view_as_complex(z.real[:, :2])),
    "constants": lambda np_, z, w: (np_.full(3, 1 - 2j), w.real * 1j, w * w.shape[0], z ** (w / 8)),
}


def assert_close(results, build, *args):
    """Each element is within a few ulp of its own size, or of the mean size if it cancelled."""
    types = [x.dtype for x in jax.eval_shape(in_jax(build), *args)]
    with jax.enable_x64():
        exact = in_jax(build)(*(jnp.asarray(x, np.promote_types(x.dtype, "f8")) for x in args))
    assert [x.dtype for x in jax.tree.leaves(results)] == types
    for ours, wanted in zip(jax.tree.leaves(results), map(np.asarray, exact), strict=True):
        error, size = abs(np.asarray(ours) * 1.0 - wanted), abs(wanted * 1.0)
        assert np.all(error <= FEW_ULP * np.finfo(np.float32).eps * (size + size.mean()))


@pytest.mark.parametrize("build", GROUPS.values(), ids=GROUPS)
def test_operations(build):
    assert_close(fuse(built(build, Z, W, symbolic=True), strict=True)(Z, W), build, Z, W)


def test_very_large_and_small_parts_and_the_branch_cut():
    z = np.array([3e30 + 4e30j, 3e-30 - 4e-30j, complex(-4, 0.0), complex(-4, -0.0), 0, 2j], "c8")
    fusion = built(lambda np_, z: (abs(z), z[:4] / z[:4].conj(), np_.sqrt(z), z[2:] ** 2.0), z)
    wide = z.astype(np.complex128)
    expected = abs(wide), wide[:4] / wide[:4].conj(), np.sqrt(wide), wide[2:] ** 2
    for ours, wanted in zip(fuse(fusion, strict=True)(z), expected, strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-6)


def test_gradients(cpu):
    def loss(np_, z, w):
        return (abs(np_.exp(z * w) / (w + 3)) + (z * z).imag).sum()

    def gradient(np_, z, w):
        return jax.grad(lambda z, w: loss(np_, z, w), (0, 1))(z, w)

    assert_close(jax.grad(cpu.fuse(built(loss, Z, W)), (0, 1))(Z, W), gradient, Z, W)


def test_pairs_in_and_out_make_one_kernel():
    def rotated(np_, pairs, angles):
        return np_.view_as_real(np_.view_as_complex(pairs) * np_.exp(1j * angles))

    args = random((5, 19, 2)), random((19,))
    fused = fuse(built(rotated, *args, symbolic=True), strict=True)
    assert_close(fused(*args), rotated, *args)
    assert len(explain(fused, *args).kernels) == 1
    with pytest.raises(FusionError, match="the extents 3 and 2 must be equal"):
        fused(random((5, 19, 3)), args[1])


def test_a_complex_scalar_beside_an_extent_and_an_alias():
    with FusionGuard(Fusion()) as fusion:
        gain, count = fusion.scalar(complex, "gain"), fusion.scalar(int, "count")
        x = fusion.input((count,), "float32")
        fusion.output(x * (gain * 2) + count * 1j, -x)
        fusion.alias(fusion.outputs[1], x)
    x = np.arange(3, dtype=np.float32)
    first, second = fuse(fusion, strict=True)(x, gain=1 - 1j, count=3)
    assert first.tolist() == [3j, 2 + 1j, 4 - 1j] and second.tolist() == [0, -1, -2]


def test_double_precision(x64):
    z = Z.astype(np.complex128)
    result = fuse(built(lambda _, z: ops.sqrt(z) * z.astype("complex64"), z), strict=True)(z)
    np.testing.assert_allclose(result, np.sqrt(z) * z, rtol=1e-15)
