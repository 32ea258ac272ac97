"""Independent kernels share one launch, such as an optimizer's over the leaves of a pytree.

Threads then wake once, small kernels run side by side, and the results skip the cache if all of
them together would overflow it.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set

from fusedsl.backends.registry import Backend
from fusedsl.faults import Faults
from fusedsl.ir.base import Expr
from fusedsl.ir.cloner import Cloner
from fusedsl.ir.fusion import Fusion, FusionGuard, located_at
from fusedsl.ir.nodes import OpaqueOp
from fusedsl.ir.tensor import TensorView, define
from fusedsl.kernel.aliasing import joint_aliases
from fusedsl.kernel.streaming import stream_stores
from fusedsl.program import KernelCall, KernelReport, shielded
from fusedsl.segment.roots import stored_as, uses_in

FEWEST = 4  # siblings that are worth compiling once more
TEMPORARY_SHARE = 1 / 16  # of a kernel's traffic, at most: all siblings' results are live at once


def share_launches(fusion: Fusion, backend: Backend, faults: Faults | None = None) -> Fusion:
    if backend.name != "cpu" or fusion.effects:  # the order below knows nothing of effects
        return fusion
    depths, results = _depths(fusion), set(map(stored_as, fusion.outputs))
    levels = defaultdict(list)
    for expr, depth in depths.items():
        if isinstance(expr, KernelCall) and _may_share(expr, results):
            levels[depth].append(expr)
    families = [_without_clashes(calls) for _, calls in sorted(levels.items())]
    families = [calls for calls in families if len(calls) >= FEWEST]
    if not families:
        return fusion
    cloner = Cloner(fusion.name, fusion.inputs)
    uses = uses_in(expr for expr in depths if isinstance(expr, OpaqueOp))
    read = {stored_as(tensor) for tensor in uses}
    for calls in families:
        try:
            _call_together(calls, cloner, backend, read)
        except Exception as error:
            if faults is None:
                raise
            faults.reason_for(error)  # and each keeps its own launch
    cloner.fusion.aliases = dict(fusion.aliases)
    return cloner.finish(fusion.outputs)


def _depths(fusion: Fusion) -> Mapping[Expr, int]:
    """The longest chain of calls up to each expression. No call needs another of equal depth."""
    depths: dict[Expr, int] = {}
    for expr in fusion.exprs():
        before = max((depths[x.definition] for x in expr.inputs if x.definition), default=0)
        depths[expr] = before + isinstance(expr, OpaqueOp)
    return depths


def _may_share(call: KernelCall, results: Set[TensorView]) -> bool:
    [kernel] = (member.kernel for member in call.members)
    temporary = sum(tensor.nbytes for tensor in call.outputs if tensor not in results)
    return temporary <= kernel.nbytes * TEMPORARY_SHARE


def _without_clashes(calls: Sequence[KernelCall]) -> list[KernelCall]:
    """Leaves out those that overwrite an array which another of them reads."""
    reads = Counter(stored_as(tensor) for call in calls for tensor in call.inputs)
    return [
        call
        for call in calls
        if all(reads[stored_as(call.inputs[operand])] == 1 for _, operand in call.taken_over)
    ]


def _call_together(
    calls: Sequence[KernelCall], cloner: Cloner, backend: Backend, read: Set[TensorView]
) -> None:
    members = tuple(member for call in calls for member in call.members)
    kernels = [member.kernel for member in members]
    outputs = [tensor for call in calls for tensor in call.outputs]
    if read.isdisjoint(outputs):
        total = sum(kernel.nbytes for kernel in kernels)
        marked = {k: stream_stores(k, backend.target, k.nbytes / total) for k in set(kernels)}
        kernels = [marked[kernel] for kernel in kernels]
    name, moved = f"{calls[0].report.name}_all", sum(call.report.bytes_moved for call in calls)
    report = KernelReport(name, "siblings", backend.name, moved, f"{len(calls)} kernels in one")
    launcher = shielded(backend.emit_together(kernels, name))
    inputs = [tensor for call in calls for tensor in call.inputs]
    if backend.builds_at_once:
        backend.build(launcher, inputs)
    operands = cloner.clones_of(inputs)
    types = tuple(tensor.type for tensor in outputs)
    opaque = (tuple(operands), name, None, launcher, types)
    in_place = tuple(pair[::-1] for pair in joint_aliases(kernels).items())
    with FusionGuard(cloner.fusion), located_at(calls[0].location):
        made = define(KernelCall(*opaque, report, members, taken_over=in_place))
    cloner.moved.update(zip(outputs, made, strict=True))
