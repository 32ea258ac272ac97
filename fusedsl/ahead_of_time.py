"""The traced, lowered and compiled forms of a fused function whose arguments are wrapped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from fusedsl.arguments import Number, Static, is_wrapper, unwrapped


@dataclass(frozen=True)
class Stage:
    """One of JAX's stages, which takes and gives the user's own values."""

    stage: Any
    owner: tuple[Any, ...]
    wrapped: Sequence[
        Any
    ]  # the wrapper or None of each leaf that it was traced for, if any has one
    is_leaf: Callable[[Any], bool]

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "stage"), name)
        if name not in ("lower", "compile"):
            return found
        return lambda *args, **kwargs: replace(self, stage=found(*args, **kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten(((*self.owner, *args), kwargs), self.is_leaf)
        if len(leaves) == len(self.wrapped):  # or else JAX will say how they differ
            leaves = list(map(_wrapped_like, self.wrapped, leaves))
        args, kwargs = jax.tree.unflatten(structure, leaves)
        return unwrapped(self.stage(*args, **kwargs), self.is_leaf)


def _wrapped_like(model: Any, leaf: Any) -> Any:
    if not is_wrapper(model):
        return leaf
    if type(model) is Number and model.traced is not None:
        return replace(model, traced=leaf)
    static = model.held if type(model) is Number else model
    if Static.of(leaf).key != static.key:
        raise TypeError(f"the function was compiled for {static.value!r}, and got {leaf!r}")
    return model
