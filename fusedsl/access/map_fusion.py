"""Whether a producer's loop nest and a consumer's may share loops.

They may share a loop if the producer iteration that writes what the consumer reads is always the
consumer's own iteration of that loop, and the loop does not carry the producer's reduction.
"""

from collections.abc import Sequence

from fusedsl.access.relations import always_equal
from fusedsl.errors import Refusal
from fusedsl.ir.index import Coordinates, Index
from fusedsl.ir.predicate import Predicate
from fusedsl.ir.tensor import TensorView


def producer_iteration(
    producer: TensorView, element: Coordinates, shared: Sequence[Index], real: Predicate
) -> Coordinates | Refusal:
    """The iteration of the producer's loops that writes `element`.

    `shared` has the consumer's position in the outer loops that the two have in common, and
    `real` tells the consumer's real iterations from its idle ones.
    """
    iteration = producer.domain.to_leaf(element)
    for depth, position in enumerate(shared):
        loop = producer.domain.leaf[depth]
        if loop.is_reduction and loop.size > 1:
            return Refusal(f"loop {depth} carries the reduction of {producer.name}")
        if not always_equal(iteration[depth], position, real):
            return Refusal(
                f"iteration {position} of loop {depth} reads what iteration {iteration[depth]} "
                f"of {producer.name} writes"
            )
    return (*shared, *iteration[len(shared) :])
