"""What the two Pallas back ends share: a whole tile is in registers, and a launcher is a jaxpr."""

from abc import abstractmethod
from functools import partial
from typing import Any

import jax

from fusedsl.backends.base import Backend, Launcher, Legalized
from fusedsl.backends.gpu.registers import why_unfit
from fusedsl.errors import FusionError
from fusedsl.kernel.nodes import Kernel
from fusedsl_primitives import transparent_jit


class PallasBackend(Backend):
    platform = "gpu"

    def legalize(self, kernel: Kernel, name: str) -> Legalized:
        if reason := why_unfit(kernel):
            raise FusionError(f"{name} cannot run on a GPU: {reason}")
        return super().legalize(kernel, name)

    def source(self, kernel: Kernel, name: str) -> str:
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in kernel.inputs]
        return str(jax.make_jaxpr(self.emit(kernel, name))(*types))

    def _launcher(self, kernel: Kernel, name: str) -> Launcher:
        # Under jit it is traced once, for `build` and for every call.
        return transparent_jit(partial(self._launch, kernel, name))

    def _finish_build(self, traced: jax.stages.Traced) -> None:
        if not self.interpret:
            traced.lower(lowering_platforms=("cuda",))

    @abstractmethod
    def _launch(self, kernel: Any, name: str, *operands: jax.Array) -> list[jax.Array]: ...
