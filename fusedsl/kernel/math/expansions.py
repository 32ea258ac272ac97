"""The table of operations that are written in terms of others.

A back end states which operations it has natively, and expands any other as it emits a kernel:

    logistic(x)  ->  div(1, add(1, exp(neg(x))))

Here `exp` is libdevice's on a GPU, and is expanded in its turn on a CPU.
"""

from collections.abc import Sequence

from fusedsl.ir.dtypes import widened
from fusedsl.kernel.math import exact, exponential, logarithm, powers, special, trigonometric
from fusedsl.kernel.math.lanes import Function, Lanes

EXPANSIONS: dict[str, Function] = {
    "rem": exact.remainder,
    "floor": exact.floor,
    "ceil": exact.ceil,
    "round_even": exact.round_even,
    "round_away": exact.round_away,
    "nextafter": exact.next_after,
    "cbrt": powers.cbrt,
    "pow": powers.power,
    "general_pow": powers.general_power,  # only `pow` emits it
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "logistic": exponential.logistic,
    "tanh": exponential.tanh,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "erf": special.erf,
    "erfc": special.erfc,
    "erf_inv": special.erf_inv,
}


def expand(operation: str, operands: Sequence[Lanes]) -> Lanes:
    """Emit the expansion of `operation`. 16-bit floats compute it in float32, and round once."""
    dtype = operands[0].dtype
    wide = dtype if operation == "nextafter" else widened(dtype)  # its step depends on the type
    return EXPANSIONS[operation](*(x.astype(wide) for x in operands)).astype(dtype)
