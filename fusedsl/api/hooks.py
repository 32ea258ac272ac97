"""The compiler's decisions, in the form in which the fusion primitive asks for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

import jax

import fusedsl_primitives
from fusedsl.driver import kept_fusions
from fusedsl.support import faults
from fusedsl.support.options import Options

if TYPE_CHECKING:  # an unsupported JAX may have none of these
    from jax.extend.core import Jaxpr, JaxprEqn, Var

    from fusedsl.driver.build import UserFusion
    from fusedsl.frontend.importer import ImportedJaxpr
    from fusedsl.program.program import Program
    from fusedsl_primitives import Loop, Site

T = TypeVar("T")


@dataclass(frozen=True)
class KernelCompiler:
    """What the fusion primitive carries: a `fusedsl_primitives.Compiler` that keeps its work.

    That protocol describes the methods. They import the compiler's stages on first use, so that a
    fusion which is found on disk needs none of them.
    """

    function: str
    options: Options
    steps: tuple[str, ...] = ()  # from the user's function to this fusion
    loop: Loop | None = None  # the loop whose body holds this fusion
    user_fusion: UserFusion | None = None  # with a schedule or aliases, which a jaxpr cannot carry

    @property
    def name(self) -> str:
        return "_".join((self.function, *self.steps))

    def derived(self, step: str, instead_of: str = "") -> Self:
        earlier = self.steps[:-1] if self.steps[-1:] == (instead_of,) else self.steps
        return replace(self, steps=(*earlier, step))

    def in_body_of(self, eqn: JaxprEqn) -> Self:
        return replace(self, loop=fusedsl_primitives.loop_around_bodies(eqn, self.loop))

    @property
    def is_strict(self) -> bool:
        return self.options.strict

    def made_strict(self) -> Self:
        return replace(self, options=replace(self.options, strict=self.options.backend != "xla"))

    def within(self, outer: Self | None) -> Self | None:
        around = outer.options if outer else Options()
        merged = self.options.within(around)
        return None if merged.can_share_kernels(around) else replace(self, options=merged)

    def without_kernels(self) -> Self:
        return replace(self, options=Options(backend="xla"))

    def exchange_sums(self, joint: Jaxpr, is_tangent: Sequence[bool]) -> Jaxpr:
        from fusedsl.jaxpr.sum_exchange import exchange_sums

        exchange = functools.partial(exchange_sums, joint, is_tangent, self._find_tiled)
        return self.attempt(joint, exchange, lambda: joint)

    def choose_saved(self, forward: Jaxpr, needed: Sequence[Var]) -> list[Var]:
        defined = [*forward.invars, *(var for eqn in forward.eqns for var in eqn.outvars)]
        positions = {var: position for position, var in enumerate(defined)}
        wanted = [positions[var] for var in needed]

        def cut() -> list[int]:
            from fusedsl.jaxpr import residuals

            placed = None if residuals.is_too_long(forward) else self._study(forward)
            saved = needed if placed is None else residuals.choose_saved(placed, needed)
            return [positions[var] for var in saved]

        def choose() -> list[Var]:
            return [defined[at] for at in self._decide(("choose_saved", forward, wanted), cut)]

        return self.attempt(forward, choose, lambda: list(needed))

    def save_less(self, flat: Jaxpr) -> Jaxpr:
        def centre(joint: Jaxpr) -> Jaxpr:
            from fusedsl.jaxpr.centring import centre_cotangents

            return centre_cotangents(joint, self._find_tiled)

        if self.options.backend == "xla":
            return flat
        rewrite = functools.partial(fusedsl_primitives.save_less, flat, self, centre)
        return self.attempt(flat, rewrite, lambda: flat)

    def speculate(self, flat: Jaxpr) -> tuple[Jaxpr, list[Any]]:
        if self.options.backend == "xla" or self.options.strict:  # which a callback must break
            return flat, []
        rewrite = functools.partial(fusedsl_primitives.speculate, flat, self, self._is_one_kernel)
        return self.attempt(flat, rewrite, lambda: (flat, []))

    def _is_one_kernel(self, jaxpr: Jaxpr) -> bool:
        def choose() -> list[int]:
            return _driver().loops_for_kernels(jaxpr, self.options, self.loop)

        return bool(self._decide(("loops_for_kernels", jaxpr), choose))

    def left_to_xla(self, jaxpr: Jaxpr) -> Collection[int]:
        everything = list(range(len(jaxpr.eqns)))

        def place() -> list[int]:
            placed = self._study(jaxpr)
            return everything if placed is None else list(placed.left)

        if self.options.strict:
            return ()
        decide = functools.partial(self._decide, ("left_to_xla", jaxpr), place)
        return set(self.attempt(jaxpr, decide, lambda: everything))

    def _find_tiled(self, jaxpr: Jaxpr) -> list[int]:
        def find() -> list[int]:
            from fusedsl.jaxpr.residuals import find_tiled

            placed = self._study(jaxpr)
            return [] if placed is None else find_tiled(placed)

        return self._decide(("find_tiled", jaxpr), find)

    def _study(self, jaxpr: Jaxpr) -> ImportedJaxpr | None:
        return _driver().study(jaxpr, self.options, self.loop)

    def leave_to_jax(self, eqn: JaxprEqn) -> None:
        from fusedsl.program.program import Fallback

        if self.options.strict:
            raise Fallback.beside_refs(eqn).under_strict(self.name)

    def run(self, jaxpr: Jaxpr, site: Site, *args: Any) -> Sequence[Any]:
        request = _driver().Request(self.name, self.options, site, self.loop, self.user_fusion)
        return _driver().build(jaxpr, request)(*args)

    def program_for(self, jaxpr: Jaxpr, site: Site) -> Program:
        """Return what `run` would run, without building it."""
        request = _driver().Request(self.name, self.options, site, self.loop, self.user_fusion)
        return _driver().program_for(jaxpr, request)

    def may_keep(self) -> bool:
        return self.user_fusion is None and kept_fusions.is_allowed(self.options)

    recall = staticmethod(kept_fusions.recall_module)
    keep = staticmethod(kept_fusions.keep_module)

    def _decide(self, question: object, decide: Callable[[], list[int]]) -> list[int]:
        """Return `decide()`, or what it gave for the same question in an earlier process."""
        facts = self.options, self.loop, jax.default_backend(), question
        return kept_fusions.decision(facts, decide) if self.may_keep() else decide()

    def attempt(self, jaxpr: Jaxpr, ours: Callable[[], T], plain: Callable[[], T]) -> T:
        try:
            return ours()
        except Exception as error:
            failure = error
        result = plain()  # outside the handler, so that the user's error is chained to none

        from fusedsl.driver.recovery.reproducer import describe_error

        faults.reason_for(failure, self.name, self.options.strict)
        if faults.is_internal(failure):
            faults.warn_of_error(failure, self.name, lambda error: describe_error(error, jaxpr))
        return result


def _driver() -> Any:
    """Import the compiler, and the operators on tensors in which its rules are written."""
    from fusedsl.api import methods  # noqa: F401
    from fusedsl.driver import build

    return build
