"""The expansions on subnormals, which a GPU keeps and neither a CPU nor the interpreter does."""

import numpy as np
import pytest

from fusedsl.ir.dtypes import F32, F64
from fusedsl.kernel.math.exact import long_remainder
from fusedsl.kernel.math.expansions import expand
from fusedsl.kernel.math.lanes import Lanes

NUMPY = {
    "select": np.where,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda x, y, z: x * y + z,
    "rem": np.fmod,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "gt": np.greater,
    "ge": np.greater_equal,
    "is_finite": np.isfinite,
    "and": np.bitwise_and,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
}


class NumpyLanes(Lanes):
    def constant(self, value):
        return np.full_like(self.raw, value)

    def has(self, feature):
        return feature == "subnormals"

    def apply(self, operation, operands, dtype):
        if operation in ("convert", "bitcast"):
            return operands[0].astype(dtype) if operation == "convert" else operands[0].view(dtype)
        with np.errstate(all="ignore"):
            return NUMPY[operation](*operands)

    def count_down(self, step, state):
        count = self
        while count.raw.max() > 0:
            count, state = step(count, state)
        return state


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_log2_is_exact_at_every_power_of_two(dtype):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    x = np.append(np.ldexp(1.0, exponents), [0, -info.smallest_subnormal]).astype(dtype)
    np.testing.assert_array_equal(
        expand("log2", [NumpyLanes(x)]).raw, [*exponents, -np.inf, np.nan]
    )


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_long_division_takes_subnormals(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    x, y = (2.0 ** rng.uniform(info.minexp - info.nmant, info.minexp + 40, (2, 999))).astype(dtype)
    np.testing.assert_array_equal(long_remainder(NumpyLanes(x), NumpyLanes(y)).raw, np.fmod(x, y))
