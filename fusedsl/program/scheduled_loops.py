"""Makes calls of the loops and branches in a Fusion that is scheduled by hand.

The schedule says which nests share a kernel. So each loop gets one of its own, and takes in only
the views and constants behind it that no step names.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace

from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.edit.cloner import Cloner, extract
from fusedsl.ir.fusion import Expr, Fusion, postorder, uses_in
from fusedsl.ir.tensor import TensorView, redefine
from fusedsl.loops.groups import Group
from fusedsl.loops.independence import is_free
from fusedsl.loops.rewrites import prepare_regions
from fusedsl.machine.facts import Target
from fusedsl.program.program import CompiledKernel
from fusedsl.schedule.loop_steps import plan_by_hand
from fusedsl.schedule.planning import BY_HAND
from fusedsl.schedule.steps import tensors_of

Tensors = Sequence[TensorView]


def replace_scheduled_loops(
    fusion: Fusion,
    target: Target,
    compile_group: Callable[[Group], CompiledKernel],
    compile_automatically: Callable[[Fusion], Fusion],
) -> Fusion:
    """Return `fusion` with calls for its regions. The other tensors keep their names and steps."""
    named = {name for step in fusion.schedule for name in tensors_of(step)}
    needed = {*fusion.outputs, *uses_in(fusion.exprs())}

    def rule(expr: Expr, operands: Tensors) -> Tensors:
        if not isinstance(expr, RegionOp):
            return redefine(expr, operands)
        inputs = _read_from_memory(expr, named)
        results = [x for x in expr.outputs if x in needed or x.name in named]
        alone, given = extract(fusion.name, inputs, results), [cloner.moved[x] for x in inputs]
        if all(x.domain.is_untouched for x in results):
            made = _splice(compile_automatically(alone), given, cloner.fusion)
        else:
            made = _compile_by_hand(alone, results, target, compile_group).call(given)
        moved = dict(zip(results, made, strict=True))
        return [moved.get(x, made[0]) for x in expr.outputs]  # nothing reads the others

    cloner = Cloner(fusion.name, fusion.inputs, rule)
    cloner.fusion.container.counts |= fusion.container.counts  # so new tensors get new names
    new = cloner.finish(fusion.outputs)
    kept = {x: y for x, y in cloner.moved.items() if not isinstance(x.definition, RegionOp)}
    for old, clone in kept.items():
        clone.name = old.name
    names = {tensor.name for tensor in kept}
    new.aliases = dict(fusion.aliases)
    new.schedule = [step for step in fusion.schedule if tensors_of(step) <= names]
    return new


def _read_from_memory(region: RegionOp, named: Set[str]) -> list[TensorView]:
    def is_inlined(tensor: TensorView) -> bool:
        return is_free(tensor.definition) and tensor.name not in named

    def operands(tensor: TensorView) -> Tensors:
        return tensor.definition.inputs if tensor.definition and is_inlined(tensor) else ()

    return [tensor for tensor in postorder(region.inputs, operands) if not is_inlined(tensor)]


def _splice(calls: Fusion, operands: Tensors, into: Fusion) -> Tensors:
    cloner = Cloner(calls.name, [])
    cloner.fusion, cloner.moved = into, dict(zip(calls.inputs, operands, strict=True))
    return cloner.clones_of(calls.outputs)


def _compile_by_hand(
    alone: Fusion, results: Tensors, target: Target, compile_: Callable[[Group], CompiledKernel]
) -> CompiledKernel:
    """Compile the Fusion of one region, whose outputs stand for the user's `results`."""
    alone = prepare_regions(alone)
    plan = plan_by_hand(alone, results, target)
    names = {old.name: new.name for old, new in zip(results, alone.outputs, strict=True)}
    steps = [step for step in results[0].fusion.schedule if step[1] in names]
    # With its steps, it does not share the kernel of an equal loop that is cut otherwise.
    alone.schedule = [(kind, names[tensor], *rest) for kind, tensor, *rest in steps]
    kernel = compile_(Group(frozenset(alone.exprs()), alone.inputs, alone.outputs, alone, {}, plan))
    return kernel._replace(report=replace(kernel.report, scheduler=BY_HAND), steps=steps)
