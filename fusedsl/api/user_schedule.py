"""Compiling a Fusion that has a schedule or aliases of its own, which a jaxpr cannot carry.

The Fusion rides on the primitive beside its jaxpr. Untransformed, it is compiled from itself;
whatever JAX derives from it is compiled from the jaxpr, and scheduled automatically.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fusedsl.api.dispatch import Fused
from fusedsl.api.hooks import KernelCompiler
from fusedsl.api.tracing import error_at_caller, name_of
from fusedsl.backends.xla.evaluate import evaluate
from fusedsl.driver.build import UserFusion
from fusedsl.frontend.calling import as_arrays, order_arguments, verified_copy
from fusedsl.frontend.specialize import specialize
from fusedsl.ir.edit.removal import drop_unread_inputs
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.tensor import TensorView
from fusedsl.schedule.steps import tensors_of
from fusedsl.support.options import Options


def call_by_hand(fusion: Fusion, options: Options) -> Callable[..., Any]:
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

    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = order_arguments(fusion, args, kwargs)
        arrays = as_arrays(fusion, arguments)
        pairs = zip(arguments, arrays, strict=True)
        return for_shapes(*(x if type(x) is int else array.shape for x, array in pairs))(arrays)

    function.__name__ = function.__qualname__ = fusion.name
    return function


def _bind_to_primitive(known: Fusion, options: Options) -> Callable[..., Any]:
    """Bind a Fusion of known shapes. As a jaxpr does, it takes only what it reads."""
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

    def run(arrays: Sequence[Any]) -> Any:
        values = dict(zip(inputs, arrays, strict=True))
        values.update(zip(known.outputs, call(*(values[x] for x in known.inputs)), strict=True))
        return values[outputs[0]] if len(outputs) == 1 else tuple(values[x] for x in outputs)

    return run
