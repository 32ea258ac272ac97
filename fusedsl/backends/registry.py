"""The back ends, behind one interface."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import jax

from fusedsl import switches
from fusedsl.backends.gpu.cards import H100, INSTALL_TRITON, has_triton, why_unserved
from fusedsl.backends.triton.legalizing import TritonKernel, for_triton
from fusedsl.errors import DeclinedError, FusionError, Refusal
from fusedsl.kernel.aliasing import joint_aliases
from fusedsl.kernel.blocking import cut_into_vectors, has_large_tiles
from fusedsl.kernel.copy_nodes import WarpgroupKernel
from fusedsl.kernel.lookahead import look_ahead
from fusedsl.kernel.next_turn import prefetch_next_turns
from fusedsl.kernel.nodes import Kernel
from fusedsl.kernel.prefetch import prefetch_inputs
from fusedsl.kernel.proofs import prove
from fusedsl.kernel.streaming import stream_stores
from fusedsl.kernel.tiles import obstacle
from fusedsl.kernel.unswitch import unswitch
from fusedsl.options import Options
from fusedsl.schedule.target import GPU, Target, cpu_target, with_one_warpgroup
from fusedsl_primitives import Card, fence, plain_settings, transparent_jit

Launcher = Callable[..., list[jax.Array]]  # from a kernel's inputs to its outputs

_NVIDIA = ("cuda", "gpu")  # as platforms; a card tells whether a "gpu" is another maker's
_NO_TRITON = "this JAX has no Triton back end, so Mosaic GPU takes its kernels"


@dataclass(frozen=True)
class Backend:
    name: str
    target: Target
    interpret: bool = False
    strict: bool = False
    builds_at_once: bool = False  # each kernel as it is made, so that its errors show there
    cuts_to_overwrite: bool = False  # a kernel in two, if it would make XLA copy a donated array
    card: Card = H100
    note: str = ""  # why it is not the back end that was asked for

    @property
    def can_overwrite(self) -> bool:
        """Whether its kernels can write a result over an operand."""
        return self.name != "mosaic"

    def taking(self, kernel: Kernel, name: str) -> tuple["Backend", str]:
        """The back end that will emit `kernel`, and why, if it is not this one."""
        if self.name != "cpu" and (reason := obstacle(kernel)):
            raise FusionError(f"{name} cannot run on a GPU: {reason}")
        if self.name != "mosaic" or not isinstance(answer := self._for_mosaic(kernel), Refusal):
            return self, self.note
        reason = f"Mosaic GPU cannot take it: {answer.reason}"
        if self.strict:
            raise FusionError(f"{name} is strict, and {reason}")
        if not has_triton():
            raise DeclinedError(Refusal(reason, INSTALL_TRITON))
        return replace(self, name="triton"), reason

    def _for_mosaic(self, kernel: Kernel) -> Kernel | Refusal:
        from fusedsl.backends.mosaic.coverage import legalize

        return legalize(kernel, self.card)

    def legalize(self, kernel: Kernel) -> Kernel:
        if self.name == "mosaic":
            return cast(Kernel, self._for_mosaic(kernel))
        if self.name == "triton":
            return for_triton(kernel, self.target)
        if has_large_tiles(kernel):
            kernel = prefetch_next_turns(cut_into_vectors(kernel, self.target), self.target)
        else:
            kernel = unswitch(look_ahead(kernel, self.target))
        kernel = stream_stores(kernel, self.target)
        return prefetch_inputs(kernel, self.target)

    def emit(self, kernel: Kernel, name: str) -> Launcher:
        """Each back end is imported when first used: LLVM and Pallas are both slow to load."""
        if switches.is_on(switches.PROVE):
            prove(kernel, name)
        if isinstance(kernel, TritonKernel):
            from fusedsl.backends.triton import emitter as triton

            return _traced_once(triton.launch, kernel, name, self.interpret)
        if isinstance(kernel, WarpgroupKernel):
            from fusedsl.backends.mosaic import emitter as mosaic

            return _traced_once(mosaic.launch, kernel, name, self.interpret)
        from fusedsl.backends.cpu import emitter, host

        return _on_cpu(emitter.emit(kernel, name, host.host()), [kernel])

    def source(self, kernel: Kernel, name: str) -> str:
        """LLVM IR, or the operations that Pallas is given."""
        if self.name == "cpu":
            from fusedsl.backends.cpu import emitter, host

            return emitter.emit(kernel, name, host.host()).ir
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in kernel.inputs]
        return str(jax.make_jaxpr(self.emit(kernel, name))(*types))

    def build(self, launcher: Launcher, operands: Sequence[Any]) -> None:
        """What the first call would do: LLVM's work, or Pallas's. Only shapes and types count."""
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        with plain_settings(x64=any(x.dtype.itemsize == 8 for x in types)):
            traced = jax.jit(functools.partial(launcher)).trace(*types)
        if self.name != "cpu" and not self.interpret:
            traced.lower(lowering_platforms=("cuda",))

    def emit_together(self, members: Sequence[Kernel], name: str) -> Launcher:
        """On a CPU. The inputs are those of each member in turn, and so are the outputs."""
        from fusedsl.backends.cpu import host, together

        return _on_cpu(together.emit_together(members, name, host.host()), members)


def _on_cpu(native: Any, members: Sequence[Kernel]) -> Launcher:
    from fusedsl.backends.cpu import runtime

    results = [jax.ShapeDtypeStruct(b.shape, b.dtype) for one in members for b in one.outputs]
    aliases = joint_aliases(members)

    def launch(*operands: jax.Array) -> list[jax.Array]:
        given = list(operands)
        for operand, result in aliases.items():
            # Without the fence, XLA would merge its precautionary copy into the reshape.
            if given[operand].shape != results[result].shape:
                [given[operand]] = fence(given[operand].reshape(results[result].shape))
        return runtime.launch(native, given, results, aliases)

    return launch


def _traced_once(launch: Launcher, *arguments: Any) -> Launcher:
    """For `build`, and for every call of the kernel."""
    return transparent_jit(functools.partial(launch, *arguments))


def choose_backend(options: Options, platform: str, card: Card | None = None) -> Backend | Refusal:
    """Returns the back end for a platform and its card, or why everything is left to XLA."""
    if options.backend == "xla":
        return Refusal("fusion is off", "leave out backend='xla'")
    if options.interpret:  # the interpreters could do more, but take what an H100 takes
        return _gpu_backend(options, H100)
    if platform == "cpu" and options.backend in (None, "cpu"):
        from fusedsl.backends.cpu.host import host
        from fusedsl.backends.cpu.runtime import why_unusable

        if (refusal := why_unusable()) is not None:
            return refusal
        return Backend("cpu", cpu_target(host().cores, host().vector_bytes, host().l2_bytes))
    if (name := options.backend) == "cpu" or (name and platform in ("cpu", "tpu")):
        advice = "; interpret=True runs it anywhere" if name != "cpu" else ""
        raise FusionError(f"backend={name!r} cannot compile for the platform {platform!r}{advice}")
    if platform not in _NVIDIA:
        return Refusal(f"there is no back end for {platform}", "run on a CPU or NVIDIA's GPUs")
    return _gpu_backend(options, card or H100)


def _gpu_backend(options: Options, card: Card) -> Backend | Refusal:
    name = "triton" if has_triton() and options.backend != "mosaic" else "mosaic"
    if (refusal := why_unserved(name, card)) is not None:
        return refusal
    if name == "triton":
        return Backend(name, GPU, options.interpret)
    note = _NO_TRITON if options.backend == "triton" else ""
    target = with_one_warpgroup(GPU)
    return Backend(name, target, options.interpret, options.strict, card=card, note=note)
