"""The fusion language: operations on TensorViews, named and typed as in jax.numpy."""

from fusedsl.ops import methods
from fusedsl.ops.creation import arange, full
from fusedsl.ops.elementwise import absolute as abs
from fusedsl.ops.elementwise import (
    add,
    astype,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    cos,
    divide,
    equal,
    erf,
    exp,
    expm1,
    greater,
    greater_equal,
    invert,
    less,
    less_equal,
    log,
    log1p,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    subtract,
    tanh,
    where,
)
from fusedsl.ops.reductions import all_ as all
from fusedsl.ops.reductions import any_ as any
from fusedsl.ops.reductions import max_ as max
from fusedsl.ops.reductions import mean, prod, var
from fusedsl.ops.reductions import min_ as min
from fusedsl.ops.reductions import sum_ as sum
from fusedsl.ops.views import broadcast_to, expand_dims, flip, reshape, transpose

methods.install()

__all__ = [
    "abs",
    "add",
    "all",
    "any",
    "arange",
    "astype",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_to",
    "cos",
    "divide",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "flip",
    "full",
    "greater",
    "greater_equal",
    "invert",
    "less",
    "less_equal",
    "log",
    "log1p",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "power",
    "prod",
    "reshape",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "subtract",
    "sum",
    "tanh",
    "transpose",
    "var",
    "where",
]
