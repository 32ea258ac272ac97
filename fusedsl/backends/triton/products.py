"""What Triton is told about a kernel that multiplies matrices."""

from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import in_context
from fusedsl.kernel.nodes import Compute, Contract, Kernel, Load, Memory, Value, products_of
from fusedsl.kernel.tiles import in_order, shape_of, size_of
from fusedsl.schedule.footprint import RESULT_BYTES, suits_tensor_cores
from fusedsl.schedule.target import TENSOR_ROWS, Target

MOST_STAGES = 4


def warps_for(kernel: Kernel) -> int:
    """A second warpgroup needs rows of its own: in a chain it would repeat the first one's work."""
    products = products_of(kernel)
    has_rows = all(shape_of(product.tile)[0] > TENSOR_ROWS for product in products)
    # A product that is scaled before it is summed cannot lie in its sum's registers.
    steps = (s for s in nodes.walk(kernel.body) if isinstance(s, Compute) and s.operation != "add")
    scaled = {x for step in steps for x in step.operands if isinstance(x, Contract)}
    is_crowded = sum(map(_bytes, [*products, *scaled])) > RESULT_BYTES
    # Without tensor cores the factors pass through registers too.
    is_crowded |= not all(suits_tensor_cores(x.left.dtype, x.precision) for x in products)
    return 8 if has_rows or is_crowded else 4


def stages_for(kernel: Kernel, target: Target) -> int:
    """Each has the matrices that a loop loads. Shared memory holds the other factors once."""
    looped = {statement for statement, context in in_context(kernel.body) if context.loops}
    loads = (s for s in looped if isinstance(s, Load) and s.buffer.memory is Memory.GLOBAL)
    fetched = {load for load in loads if len(load.tile) > 1}
    staying = 0
    for product in products_of(kernel):
        rows = in_order(product.tile)[0]
        for factor in set(product.arguments) - fetched:
            is_made_in_registers = factor in looped and rows in factor.tile
            staying += 0 if is_made_in_registers else _bytes(factor)
    affordable = (target.shared_memory - staying) // max(sum(map(_bytes, fetched)), 1)
    return max(1, min(affordable, MOST_STAGES))


def finished_products(kernel: Kernel) -> frozenset[Value]:
    """Sums of one tile. Triton would make whatever is added to one the start of that sum."""
    sums = (s for s in nodes.walk(kernel.body) if isinstance(s, Compute) and s.operation == "add")
    return frozenset(s for s in sums if set(map(type, s.operands)) == {Contract, nodes.Constant})


def _bytes(value: Value) -> int:
    return size_of(value.tile) * value.dtype.itemsize
