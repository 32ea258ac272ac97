"""The compiler's decisions, in the form in which the fusion primitive asks for them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

from fusedsl import keeping
from fusedsl.faults import Faults
from fusedsl.options import Options
from fusedsl_primitives import hide_from_tracebacks

if TYPE_CHECKING:  # an unsupported JAX may have none of these
    from jax.extend.core import Jaxpr, JaxprEqn, Var

    from fusedsl_primitives import Module, Site

hide_from_tracebacks(__file__)

T = TypeVar("T")


@dataclass(frozen=True)
class KernelCompiler:
    """What the fusion primitive carries: a `fusedsl_primitives.Compiler` that keeps its work.

    The compiler's stages are imported when first used, so what is kept needs none of them.
    """

    function: str
    options: Options
    steps: tuple[str, ...] = ()  # from the user's function to this fusion

    @property
    def name(self) -> str:
        return "_".join((self.function, *self.steps))

    def derived(self, step: str, instead_of: str = "") -> Self:
        earlier = self.steps[:-1] if self.steps[-1:] == (instead_of,) else self.steps
        return dataclasses.replace(self, steps=(*earlier, step))

    @property
    def is_strict(self) -> bool:
        return self.options.strict

    def made_strict(self) -> Self:
        options = dataclasses.replace(self.options, strict=self.options.backend != "xla")
        return dataclasses.replace(self, options=options)

    def within(self, outer: Self | None) -> Self | None:
        around = outer.options if outer else Options()
        merged = self.options.within(around)
        is_part = merged.can_share_kernels(around)
        return None if is_part else dataclasses.replace(self, options=merged)

    def without_kernels(self) -> Self:
        return dataclasses.replace(self, options=Options(backend="xla"))

    def exchange_sums(self, joint: Jaxpr, is_tangent: Sequence[bool]) -> Jaxpr:
        from fusedsl.segment.exchange import exchange_sums

        exchanged = functools.partial(exchange_sums, joint, is_tangent, self.left_to_xla)
        return self.attempt(joint, exchanged, lambda: joint)

    def choose_saved(self, forward: Jaxpr, needed: Sequence[Var]) -> list[Var]:
        defined = [*forward.invars, *(var for eqn in forward.eqns for var in eqn.outvars)]
        positions = {var: position for position, var in enumerate(defined)}

        def cut() -> list[int]:
            from fusedsl.segment.saving import choose_saved

            saved = choose_saved(forward, needed, self.left_to_xla(forward))
            return [positions[var] for var in saved]

        def chosen() -> list[Var]:
            question = "choose_saved", forward, [positions[var] for var in needed]
            return [defined[position] for position in self._decided(question, cut)]

        return self.attempt(forward, chosen, lambda: list(needed))

    def save_less(self, flat: Jaxpr) -> Jaxpr:
        from fusedsl_primitives import save_less

        def centred(joint: Jaxpr) -> Jaxpr:
            from fusedsl.segment.centring import centre_cotangents

            return centre_cotangents(joint, self.left_to_xla(joint))

        if self.options.backend == "xla":
            return flat
        return self.attempt(flat, lambda: save_less(flat, self, centred), lambda: flat)

    def left_to_xla(self, jaxpr: Jaxpr) -> Collection[int]:
        def placed() -> list[int]:
            from fusedsl.segment.placement import left_to_xla

            return list(left_to_xla(jaxpr))

        def left() -> Collection[int]:
            return set(self._decided(("left_to_xla", jaxpr), placed))

        everything: Collection[int] = range(len(jaxpr.eqns))
        if self.options.backend == "xla":
            return everything
        if self.options.strict:
            return ()
        return self.attempt(jaxpr, left, lambda: everything)

    def leave_to_jax(self, eqn: JaxprEqn) -> None:
        from fusedsl.program import Fallback

        if self.options.strict:
            raise Fallback.beside_refs(eqn).under_strict(self.name)

    def run(self, jaxpr: Jaxpr, site: Site, *args: Any) -> Sequence[Any]:
        from fusedsl.compiler import runnable

        return runnable(jaxpr, self.name, self.options, site)(*args)

    def may_keep(self) -> bool:
        return type(self.options) is Options and keeping.is_allowed(self.options)

    def recall(self, key: str) -> bytes | None:
        return keeping.recall_module(key)

    def keep(self, key: str, module: Module) -> None:
        keeping.keep_module(key, module)

    def _decided(self, question: object, decide: Callable[[], list[int]]) -> list[int]:
        """Return `decide()`, or what it gave for the same question in an earlier process."""
        return keeping.decision((self.options, question), decide) if self.may_keep() else decide()

    def attempt(self, jaxpr: Jaxpr, ours: Callable[[], T], plain: Callable[[], T]) -> T:
        try:
            return ours()
        except Exception as error:
            failure = error
        result = plain()  # outside the handler, so that the user's error is chained to none

        from fusedsl.reproducer import report_of

        faults = Faults(self.name, self.options.strict)
        faults.reason_for(failure)
        faults.warn(functools.partial(report_of, program=jaxpr))
        return result
