"""`fuse` on a Fusion that was built by hand. It is evaluated to a jaxpr, as any function is.

A jaxpr cannot carry a schedule or aliases, so a Fusion with those rides on the primitive beside it.
Untransformed, it is compiled from itself. What JAX derives from it is scheduled automatically.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusedsl.api.dispatch import Fused
from fusedsl.api.hooks import KernelCompiler
from fusedsl.api.tracing import error_at_caller, name_of
from fusedsl.backends.xla.evaluate import evaluate
from fusedsl.frontend.calling import verified_copy, with_signature_of
from fusedsl.frontend.complex_ends import call_on_parts, has_complex_ends
from fusedsl.frontend.specialize import specialize
from fusedsl.ir.edit.removal import drop_unread_inputs
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.tensor import TensorView
from fusedsl.schedule.steps import tensors_of
from fusedsl.support.options import Options
from fusedsl_primitives import UNSUPPORTED_JAX


def fuse_fusion(fusion: Fusion, options: Options, jit_options: Mapping[str, Any]) -> Fused:
    """Fuse a Fusion. Its Python numbers stay static, to serve as extents and in assumptions."""
    if has_complex_ends(fusion):
        on_parts = call_on_parts(fusion, lambda real: fuse_fusion(real, options, {}))
        return Fused(on_parts, None, jit_options, traced=())
    if (fusion.schedule or fusion.aliases) and not UNSUPPORTED_JAX:
        return Fused(_call_by_hand(fusion, options), None, jit_options, traced=(float,))
    function = as_function(fusion)
    return Fused(function, KernelCompiler(name_of(function), options), jit_options, traced=())


def as_function(fusion: Fusion) -> Callable[..., Any]:
    """Return what `fusion` computes now as a JAX function."""
    copy = verified_copy(fusion)
    return with_signature_of(copy, lambda given, arrays: evaluate(specialize(copy, given), *arrays))


def _call_by_hand(fusion: Fusion, options: Options) -> Callable[..., Any]:
    """Return `fusion` as a function, which binds the primitive anew for each shape."""
    if options.passes and fusion.schedule:
        raise error_at_caller(
            f"{fusion.name} has a schedule of its own, which names tensors that `passes` would "
            "replace: apply the passes first, and schedule their result"
        )
    fusion = verified_copy(fusion)

    @functools.cache
    def for_shapes(*arguments: Any) -> Callable[..., Any]:
        return _bind_to_primitive(specialize(fusion, arguments), options)

    def run(arguments: list[Any], arrays: list[Any]) -> list[Any]:
        pairs = zip(arguments, arrays, strict=True)
        return for_shapes(*(x if type(x) is int else array.shape for x, array in pairs))(arrays)

    return with_signature_of(fusion, run)


def _bind_to_primitive(known: Fusion, options: Options) -> Callable[..., Any]:
    """Bind a Fusion of known shapes. As a jaxpr does, it takes only what it reads."""
    from fusedsl.driver.build import UserFusion  # which an unsupported JAX cannot import

    inputs, outputs = known.inputs, known.outputs
    drop_unread_inputs(known)
    live = {tensor.name for tensor in known.container.of(TensorView)}
    known.schedule = [step for step in known.schedule if tensors_of(step) <= live]
    known.outputs = [tensor for tensor in dict.fromkeys(outputs) if tensor.definition]
    taken, made = ({t: n for n, t in enumerate(end)} for end in (known.inputs, known.outputs))
    pairs = ((outputs[output], inputs[source]) for output, source in known.aliases.items())
    known.aliases = {made[new]: taken[old] for new, old in pairs if new in made and old in taken}

    def body(*arrays: Any) -> list[Any]:
        return evaluate(known, *arrays)

    body.__name__ = known.name
    name = name_of(body)
    call = Fused(body, KernelCompiler(name, options, user_fusion=UserFusion(known, name)), {})

    def run(arrays: Sequence[Any]) -> list[Any]:
        values = dict(zip(inputs, arrays, strict=True))
        values.update(zip(known.outputs, call(*(values[x] for x in known.inputs)), strict=True))
        return [values[x] for x in outputs]

    return run
