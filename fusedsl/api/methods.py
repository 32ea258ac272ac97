"""Every method of Fusion, TensorView and Scalar that is defined outside its class.

The IR cannot import the layers that are built on it, so its classes only declare these methods for
type checkers. This module attaches them all. It is imported with `fusedsl.Fusion`, and by the hooks
before they compile.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from fusedsl import ops
from fusedsl.ir import declarations, identity, printing
from fusedsl.ir.edit import cloner, removal
from fusedsl.ir.extent import Scalar, shared_constant
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.serialize import load, save
from fusedsl.ir.tensor import TensorView
from fusedsl.ops import checks, indexing, signature
from fusedsl.schedule.methods import Loops, nests_of, schedule_text


class _LazyMethod(NamedTuple):
    """A method whose module is imported on first use, since it needs the whole compiler."""

    module: str
    name: str

    def __get__(self, fusion: Fusion | None, owner: type) -> Any:
        return getattr(import_module(self.module), self.name).__get__(fusion, owner)


def _swap_operands(function: Callable[..., TensorView]) -> Callable[..., TensorView]:
    return functools.wraps(function)(lambda right, left: function(left, right))


FUSION_METHODS: dict[str, Any] = {
    "input": signature.declare_input,
    "scalar": signature.declare_scalar,
    "output": signature.declare_outputs,
    "alias": declarations.alias,
    "assume_equal": declarations.assume_equal,
    "assume_positive": declarations.assume_positive,
    "assume_non_negative": declarations.assume_non_negative,
    "copy": cloner.copy_fusion,
    "__copy__": cloner.copy_fusion,
    "__deepcopy__": lambda fusion, memo: fusion.copy(),
    "__eq__": identity.are_equal,
    "__hash__": lambda fusion: hash(identity.structure(fusion)),
    "fingerprint": identity.fingerprint,
    "remove": removal.remove,
    "__str__": printing.to_text,
    "to_text": printing.to_text,
    "to_dot": printing.to_dot,
    "to_json": save.to_json,
    "from_json": staticmethod(load.from_json),
    "replay_schedule": nests_of,
    "schedule_text": schedule_text,
    "segment": _LazyMethod("fusedsl.api.inspection", "segment_fusion"),
    "scheduled": _LazyMethod("fusedsl.api.inspection", "scheduled"),
    "zero": property(lambda fusion: shared_constant(fusion, 0)),
    "one": property(lambda fusion: shared_constant(fusion, 1)),
    "true": property(lambda fusion: shared_constant(fusion, True)),
    "false": property(lambda fusion: shared_constant(fusion, False)),
}

_BINARY_OPERATORS: dict[str, Callable[..., TensorView]] = {
    "add": ops.add,
    "sub": ops.subtract,
    "mul": ops.multiply,
    "truediv": ops.divide,
    "floordiv": ops.floor_divide,
    "mod": ops.remainder,
    "matmul": ops.matmul,
    "lshift": ops.left_shift,
    "rshift": ops.right_shift,
    "pow": ops.power,
    "and": ops.bitwise_and,
    "or": ops.bitwise_or,
    "xor": ops.bitwise_xor,
}
TENSOR_METHODS: dict[str, Any] = {
    **{f"__{name}__": function for name, function in _BINARY_OPERATORS.items()},
    **{f"__r{name}__": _swap_operands(function) for name, function in _BINARY_OPERATORS.items()},
    "__neg__": ops.negative,
    "__abs__": ops.abs,
    "__invert__": ops.invert,
    "__eq__": ops.equal,  # so the compiler finds tensors in sets, never in lists
    "__ne__": ops.not_equal,
    "__lt__": ops.less,
    "__le__": ops.less_equal,
    "__gt__": ops.greater,
    "__ge__": ops.greater_equal,
    "__getitem__": checks.operation(indexing.index),
    "reshape": lambda x, *shape: ops.reshape(x, shape[0] if len(shape) == 1 else shape),
    "T": property(ops.transpose),
    "real": property(ops.real),
    "imag": property(ops.imag),
    **{name: getattr(ops, name) for name in ("astype", "conj", "sum", "max", "min", "mean", "var")},
    # The schedule steps: split, merge, compute_at and so on.
    **{name: step for name, step in vars(Loops).items() if callable(step) and name[0] != "_"},
}

# Scalars do their own arithmetic. Under these other operators they give a tensor with no axes.
_SCALAR_OPERATORS = "pow rpow and rand or ror xor rxor abs invert lt le gt ge"

for _name, _method in FUSION_METHODS.items():
    setattr(Fusion, _name, _method)
for _name, _method in TENSOR_METHODS.items():
    setattr(TensorView, _name, _method)
for _name in _SCALAR_OPERATORS.split():
    setattr(Scalar, f"__{_name}__", TENSOR_METHODS[f"__{_name}__"])
