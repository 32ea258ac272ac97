"""What a user may ask of `fuse`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from fusedsl.errors import FusionError

BACKENDS = ("cpu", "triton", "mosaic", "xla")


@dataclass(frozen=True)
class Options:
    backend: str | None = None
    strict: bool = False
    interpret: bool = False
    autotune: bool = False
    passes: Sequence[Callable[..., Any]] = ()

    def __post_init__(self) -> None:
        if self.backend is not None and self.backend not in BACKENDS:
            choices = ", ".join(map(repr, BACKENDS))
            raise FusionError(f"backend must be None or one of {choices}, not {self.backend!r}")
        for flag in ("strict", "interpret", "autotune"):
            if not isinstance(getattr(self, flag), bool):
                raise FusionError(f"{flag} must be True or False, not {getattr(self, flag)!r}")
        if not isinstance(self.passes, list | tuple) or not all(map(callable, self.passes)):
            raise FusionError(f"passes must be a list of functions, not {self.passes!r}")
        # Options key the caches. A dataclass is unhashable, and a partial hashes by identity.
        hashable = (each if isinstance(each, Hashable) else partial(each) for each in self.passes)
        object.__setattr__(self, "passes", tuple(hashable))
        if self.strict and self.backend == "xla":
            raise FusionError("strict=True needs generated kernels, and backend='xla' makes none")
        if self.interpret and self.backend == "cpu":
            raise FusionError("interpret=True is for the GPU back ends, not for backend='cpu'")

    def within(self, outer: "Options") -> Self:
        """Merge these options with those of an enclosing call, which fill in what is left open."""
        has_own = self.backend is not None or self.interpret
        has_own |= outer.backend == "xla" and (self.strict or self.autotune or bool(self.passes))
        chosen = self if has_own else outer
        if chosen.backend == "xla":
            return replace(self, **vars(chosen))
        return replace(
            self,
            backend=chosen.backend,
            interpret=chosen.interpret,
            strict=self.strict or outer.strict,
            autotune=self.autotune or outer.autotune,
            passes=[*(each for each in self.passes if each not in outer.passes), *outer.passes],
        )

    def can_share_kernels(self, other: "Options") -> bool:
        """Tell whether both ask for the same, but for `strict`, which each operation can carry."""
        return vars(self) | {"strict": other.strict} == vars(other)
