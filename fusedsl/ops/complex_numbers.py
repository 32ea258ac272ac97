"""Complex arithmetic, on real and imaginary parts."""

from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import COMPLEX, COMPLEX_OF
from fusedsl.ir.extent import may_equal
from fusedsl.ir.tensor import TensorView
from fusedsl.ops.checks import as_tensor
from fusedsl.ops.creation import constant
from fusedsl.ops.elementwise import COMPLEX_RULES, apply, arctan2, where
from fusedsl.ops.functions import hypot
from fusedsl.ops.indexing import index, stack
from fusedsl.ops.views import Parts, broadcast_in_dim, from_parts, parts


def real(z: TensorView) -> TensorView:
    return parts(z).real if as_tensor(z, "real").dtype in COMPLEX else z


def imag(z: TensorView) -> TensorView:
    is_complex = as_tensor(z, "imag").dtype in COMPLEX
    return parts(z).imag if is_complex else constant(0, z.dtype, z.shape)


def conj(z: TensorView) -> TensorView:
    return from_parts(real(z), -imag(z)) if as_tensor(z, "conj").dtype in COMPLEX else z


def angle(z: TensorView) -> TensorView:
    return arctan2(imag(z), real(z))


def view_as_real(z: TensorView) -> TensorView:
    """Return real numbers, with a last axis that holds the real and the imaginary part."""
    if as_tensor(z, "view_as_real").dtype not in COMPLEX:
        raise FusionError(f"view_as_real takes a complex tensor, not {z.signature}")
    return stack(parts(z), -1)


def view_as_complex(pairs: TensorView) -> TensorView:
    """Return the complex numbers whose real and imaginary parts lie along the last axis."""
    shape = as_tensor(pairs, "view_as_complex").shape
    if pairs.dtype not in COMPLEX_OF or not shape or not may_equal(shape[-1], 2):
        raise FusionError(
            f"view_as_complex takes float32 or float64 with a last axis of 2, not {pairs.signature}"
        )
    pairs = broadcast_in_dim(pairs, (*shape[:-1], 2), range(pairs.ndim))  # checks it at the call
    return from_parts(index(pairs, (..., 0)), index(pairs, (..., 1)))


def _divide(z: Parts, w: Parts) -> Parts:
    """Divide by Smith's method, which squares nothing that could overflow."""
    is_real_larger = apply("abs", w.real) >= apply("abs", w.imag)
    large, small = where(is_real_larger, w.real, w.imag), where(is_real_larger, w.imag, w.real)
    a, b = where(is_real_larger, z.real, z.imag), where(is_real_larger, z.imag, z.real)
    ratio = small / where(apply("eq", large, 0), 1, large)
    scale = large + small * ratio
    imaginary = (b - a * ratio) / scale
    return Parts((a + b * ratio) / scale, where(is_real_larger, imaginary, -imaginary))


def _exp(z: Parts) -> Parts:
    size = apply("exp", z.real)
    is_real = apply("eq", z.imag, 0) & ~apply("is_finite", size)
    return Parts(size * apply("cos", z.imag), where(is_real, z.imag, size * apply("sin", z.imag)))


def _sqrt(z: Parts) -> Parts:
    """Compute the larger part from a sum with no cancellation, and the smaller part from that."""
    is_right = z.real >= 0
    large = apply("sqrt", where(is_right, z.real, -z.real) / 2 + hypot(*z) / 2)
    small = z.imag / where(apply("eq", large, 0), 1, large * 2)
    is_below = (z.imag < 0) | (1 / z.imag < 0)  # also for -0.0
    flipped = Parts(where(is_below, -small, small), where(is_below, -large, large))
    return _select(is_right, Parts(large, small), flipped)


def _power(z: Parts, w: Parts) -> Parts:
    general = parts(apply("exp", from_parts(*w) * apply("log", from_parts(*z))))
    at_zero = _equal(z, (0, 0)) & (w.real >= 0) & apply("eq", w.imag, 0)
    limit = apply("convert", apply("eq", w.real, 0), dtype=w.real.dtype)
    return Parts(where(at_zero, limit, general.real), where(at_zero, 0, general.imag))


def _equal(z: Parts, w: Any) -> TensorView:
    return apply("eq", z.real, w[0]) & apply("eq", z.imag, w[1])


def _select(condition: TensorView, z: Parts, w: Parts) -> Parts:
    return Parts(where(condition, z.real, w.real), where(condition, z.imag, w.imag))


def _angle_sum(z: Parts, first: tuple[str, str], second: tuple[str, str]) -> Parts:
    """Return `f(x) * g(y)` for both pairs `(f, g)`: the terms of an angle sum at `x + iy`."""
    return Parts(*(apply(f, z.real) * apply(g, z.imag) for f, g in (first, second)))


def _cos(z: Parts) -> Parts:
    even, odd = _angle_sum(z, ("cos", "cosh"), ("sin", "sinh"))
    return Parts(even, -odd)


COMPLEX_RULES |= {
    "add": lambda z, w: Parts(z.real + w.real, z.imag + w.imag),
    "sub": lambda z, w: Parts(z.real - w.real, z.imag - w.imag),
    "neg": lambda z: Parts(-z.real, -z.imag),
    "mul": lambda z, w: Parts(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real),
    "div": _divide,
    "eq": _equal,
    "ne": lambda z, w: ~_equal(z, w),
    "select": _select,
    "abs": lambda z: hypot(*z),
    "is_finite": lambda z: apply("is_finite", z.real) & apply("is_finite", z.imag),
    "exp": _exp,
    "log": lambda z: Parts(apply("log", hypot(*z)), apply("atan2", z.imag, z.real)),
    "sqrt": _sqrt,
    "pow": _power,
    "sin": lambda z: _angle_sum(z, ("sin", "cosh"), ("cos", "sinh")),
    "cos": _cos,
    "sinh": lambda z: _angle_sum(z, ("sinh", "cos"), ("cosh", "sin")),
    "cosh": lambda z: _angle_sum(z, ("cosh", "cos"), ("sinh", "sin")),
}
