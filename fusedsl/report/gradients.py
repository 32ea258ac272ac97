"""What a forward pass saves for a derivative, and what the derivative rematerializes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn

from fusedsl.frontend.equations import VIEWS
from fusedsl.ir.fusion import describe
from fusedsl.report.calls import Call
from fusedsl_primitives import FusedCall, bytes_of, is_rematerialized, user_location

_DERIVATIVES = frozenset({"backward", "tangent"})


@dataclass(frozen=True)
class Value:
    op: str
    type: str
    nbytes: int
    location: str


@dataclass(frozen=True)
class Gradient:
    fusion: str
    saved: tuple[Value, ...]  # beside the function's own arguments
    recomputed: tuple[Value, ...]


def are_parts_of_one(first: FusedCall, second: FusedCall) -> bool:
    """Tell whether differentiation has parted them, and so no user could join them."""
    a, b = first.compiler, second.compiler
    is_derived = not _DERIVATIVES.isdisjoint(a.steps + b.steps)
    return is_derived and a.function == b.function and a.steps != b.steps


def _is_derivative(call: FusedCall) -> bool:
    steps = call.compiler.steps
    return not _DERIVATIVES.isdisjoint(steps) and steps[-1] != "forward"


def gradients_of(calls: Sequence[Call]) -> list[Gradient]:
    by_trace = {call.traced: call for call in calls}
    return [
        Gradient(x.name, tuple(_saved_values(x, by_trace)), tuple(_rematerialized_values(x)))
        for x in calls
        if _is_derivative(x.traced)
    ]


def _saved_values(call: Call, by_trace: dict[FusedCall, Call]) -> Iterator[Value]:
    """Yield what is saved for `call`, in the types that it gets: a loop has stacked them."""
    for origin, operand in call.linked_operands.items():
        is_saved = origin.is_direct and "forward" in origin.call.compiler.steps
        if is_saved and are_parts_of_one(origin.call, call.traced) and bytes_of(operand):
            forward = by_trace[origin.call].jaxpr
            makers = {var: eqn for eqn in forward.eqns for var in eqn.outvars}
            result = atom = forward.outvars[origin.position]
            while (eqn := makers.get(atom)) and eqn.primitive.name in VIEWS and eqn.invars:  # type: ignore[arg-type]
                atom = eqn.invars[0]
            if eqn := eqn or makers.get(result):  # type: ignore[arg-type]
                yield _describe_value(eqn, operand)


def _rematerialized_values(call: Call) -> Iterator[Value]:
    for eqn in call.jaxpr.eqns:
        if is_rematerialized(eqn) and eqn.primitive.name not in VIEWS:
            yield _describe_value(eqn, eqn.outvars[0].aval)


def _describe_value(eqn: JaxprEqn, aval: Any) -> Value:
    type_ = f"{aval.dtype}{list(aval.shape)}"
    return Value(eqn.primitive.name, type_, bytes_of(aval), describe(user_location(eqn)))
