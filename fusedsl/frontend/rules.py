"""The table that says how each JAX primitive is written in the language.

JAX keeps adding parameters, and some change the result. So none is ever ignored: an equation with
an unknown parameter stays with XLA until its rule names it, or a table here calls it harmless.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, get_args, get_type_hints

import fusedsl_primitives as primitives  # an unsupported JAX has only some of its names
from fusedsl.errors import Refusal
from fusedsl.ir.tensor import TensorView

# A rule takes the primitive's operands, and by keyword the parameters that it knows.
Imported = TensorView | Sequence[TensorView] | Refusal
Rule = TypeVar("Rule", bound=Callable[..., Imported])

# By name, since not every version of JAX has every primitive.
RULES: dict[str, Callable[..., Imported]] = {}
# These come first in the body of a region, where one operation for XLA costs the loop its kernel.
REGION_RULES: dict[str, Callable[..., Imported]] = {}

# For each parameter, a test of whether a value of it leaves every primitive's result unchanged.
_IS_HARMLESS: dict[str, Callable[[Any], bool]] = {
    "accuracy": lambda value: value is None,
    "reduction_order": lambda order: primitives.is_any_order(order),
    # The result's type records these.
    **dict.fromkeys(("out_sharding", "sharding", "weak_type"), lambda _: True),
    # Promises, on which kernels do not rely, and a hint for XLA's own loop.
    **dict.fromkeys(("indices_are_sorted", "unique_indices", "unroll"), lambda _: True),
}


def imports(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def parameters_for(rule: Callable[..., Any], params: Mapping[str, Any]) -> dict[str, Any] | Refusal:
    named, given = _keywords_of(rule), {}
    for name, value in params.items():
        if name in named:
            given[name] = value
        elif name not in _IS_HARMLESS or not _IS_HARMLESS[name](value):
            return Refusal(
                f"kernels cannot honour its parameter {name}={value!r}",
                f"leave {name} at its default",
            )
    return given


@functools.cache
def _keywords_of(rule: Callable[..., Any]) -> frozenset[str]:
    """Return a rule's keyword-only parameters, and the keys of a `**rest: Unpack[TypedDict]`."""
    names: set[str] = set()
    for name, parameter in inspect.signature(rule).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            names.add(name)
        elif parameter.kind is parameter.VAR_KEYWORD:
            names.update(get_type_hints(*get_args(parameter.annotation)))
    return frozenset(names)
