"""One warning for a function that keeps being compiled again, which names the argument at fault."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import jax

from fusedsl.api.arguments import Arguments, Number, Parameters, Static, is_wrapper
from fusedsl_primitives import caller_location

MANY = 10  # variants of one argument

_ADVICE = {
    "value": "It is static, because it is no array or number, or because the function needs it in "
    "Python. Make functions and other objects once, and name one whose attributes do not matter "
    "in static_argnums.",
    "shape": "Pad it to one of a few shapes.",
    "structure": "Keep its keys, its length and its static fields the same.",
}


class RecompileWatch:
    def __init__(self, name: str, parameters: Parameters) -> None:
        self.name, self.parameters = name, parameters
        self.variants: dict[tuple[str, str], set[Hashable]] = defaultdict(set)
        self.has_warned = False

    def record(self, arguments: Arguments) -> None:
        """Take note of the wrapped arguments of a call that has to be traced."""
        if self.has_warned:
            return
        for argument, aspect, variant in self._aspects(arguments):
            self.variants[argument, aspect].add(variant)
            if len(self.variants[argument, aspect]) >= MANY:
                self.has_warned = True
                self.variants.clear()
                message = (
                    f"{self.name} has been compiled {MANY} times or more, because the {aspect} of "
                    f"{argument} keeps changing. {_ADVICE[aspect]}"
                )
                warnings.warn_explicit(message, UserWarning, *(caller_location() or (__file__, 0)))
                return

    def _aspects(self, arguments: Arguments) -> Iterator[tuple[str, str, Any]]:
        """Yield (argument, aspect, variant) for everything that a trace depends on."""
        for path, leaf in jax.tree.leaves_with_path(arguments, is_wrapper):
            if type(leaf) is Number and leaf.may_get_gradient:  # such as a layer's number in a loop
                continue
            name = self.parameters.name(path)
            leaf = leaf.constant if type(leaf) is Number else leaf
            if type(leaf) is not Static:
                yield name, "shape", getattr(leaf, "shape", None)  # a token has none
            elif leaf.is_refused:
                yield from ((name + inner, "value", mark) for inner, mark in leaf.key)
            else:
                yield name, "value", leaf.key
        is_argument = lambda path, _: len(path) == 2  # noqa: E731
        for path, argument in jax.tree.leaves_with_path(arguments, is_argument, True):
            yield self.parameters.name(path), "structure", jax.tree.structure(argument, is_wrapper)
