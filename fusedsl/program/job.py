"""What all stages of one compilation share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from jax import lax
from jax.extend.core import Jaxpr

from fusedsl.backends.base import Backend, Launcher
from fusedsl.ir.fusion import Fusion
from fusedsl.machine.facts import Target
from fusedsl.placement.choose import Setting
from fusedsl.program.program import CompiledKernel
from fusedsl.schedule.planning import KernelSource, Variant
from fusedsl.support.options import Options
from fusedsl_primitives import Loop, Site

Stage = TypeVar("Stage", bound=Callable[..., Any])


def _raise(source: object, error: Exception, job: Job) -> NoReturn:
    raise error


def _default_variant(source: KernelSource, job: Job) -> Variant:
    return Variant(job.target)


@dataclass(frozen=True)
class Job:
    name: str
    backend: Backend
    options: Options = field(default_factory=Options)
    site: Site = field(default=Site("cpu"))
    loop: Loop | None = None  # whose body is being compiled
    user_fusion: Fusion | None = None  # is compiled in place of the jaxpr, if it is given
    user_aliases: Mapping[int, int] = field(default_factory=dict)  # for the jaxpr, if it is not
    is_strict: bool = False  # in whole, or in some function inside
    needs_bitwise_match: bool = False  # since another fusion rematerializes some of its values
    may_reorder_sums: bool = True  # as loops' kernels do: see `placement/loops.py`
    builds_at_once: bool = False  # each kernel as it is made, so that its errors show there
    # The driver sets these two, to recover from errors and to autotune.
    recover: Callable[[Any, Exception, Job], Any] = _raise
    choose_variant: Callable[[KernelSource, Job], Variant] = _default_variant
    kernels: dict[KernelSource, CompiledKernel] = field(default_factory=dict, init=False)
    whole_bodies: set[Jaxpr] = field(default_factory=set, init=False)  # see `Program`

    @property
    def target(self) -> Target:
        return self.backend.target

    @property
    def setting(self) -> Setting:
        return Setting(self.target, self.options.strict, self.loop)

    @property
    def next_kernel_name(self) -> str:
        return f"fusedsl_{self.name}_{len(self.kernels)}"

    @property
    def cuts_to_overwrite(self) -> bool:
        """Tell whether to cut a kernel in two if it would make XLA copy a donated array.

        A loop has a quicker way around the copy of its carry: see `double_buffering.py`.
        """
        return not all(x.is_carry for x in self.site.overwrites)

    def make_launcher(self, backend: Backend, emitted: Launcher, inputs: Sequence[Any]) -> Launcher:
        """Finish what `backend` has emitted for inputs of these types."""
        launcher = with_result_barrier(emitted)
        if self.builds_at_once:
            backend.build(launcher, inputs)
        return launcher


def with_result_barrier(call: Launcher) -> Launcher:
    """Keep a call with several results from becoming the root of a loop's body.

    XLA takes the operands of that root for the next carry. A carry that the call reads then looks
    unchanging, and its first value is used for ever.
    """

    def run(*operands: Any) -> list[Any]:
        *others, last = call(*operands)
        return [*others, lax.optimization_barrier(last) if others else last]

    return run


def falls_back_to_xla(stage: Stage) -> Stage:
    """Make a stage a boundary for errors: after one, the job's `recover` gives its result."""

    @functools.wraps(stage)
    def guarded(source: Any, job: Job) -> Any:
        try:
            return stage(source, job)
        except Exception as error:
            return job.recover(source, error, job)

    return guarded  # type: ignore[return-value]
