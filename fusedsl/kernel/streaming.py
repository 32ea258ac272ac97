"""Marks the stores that should skip the cache, which spares memory a read of what they replace."""

from collections.abc import Sequence
from dataclasses import replace

from fusedsl.ir.predicate import ALWAYS
from fusedsl.kernel.nodes import (
    Block,
    Buffer,
    Kernel,
    Statement,
    Store,
    contiguous_lanes,
    vector_of,
)
from fusedsl.schedule.target import Target

LEAST_VECTOR_BYTES = 16


def stream_stores(kernel: Kernel, target: Target) -> Kernel:
    """Only where the results would be gone from the cache before anything could read them."""
    traffic = sum(buffer.nbytes for buffer in (*kernel.inputs, *kernel.outputs))
    if target.streaming_bytes is None or traffic < target.streaming_bytes:
        return kernel
    large = {buffer for buffer in kernel.outputs if buffer.nbytes >= target.streaming_bytes // 4}
    return replace(kernel, body=_marked(kernel.body, large - set(kernel.aliases.values())))


def _marked(statements: Sequence[Statement], large: set[Buffer]) -> list[Statement]:
    marked: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Block):
            statement = replace(statement, body=_marked(statement.body, large))
        elif isinstance(statement, Store) and statement.buffer in large and _is_aligned(statement):
            statement = replace(statement, streaming=True)
        marked.append(statement)
    return marked


def _is_aligned(store: Store) -> bool:
    """Whether it writes whole vectors, each at a multiple of its length."""
    lanes, along = contiguous_lanes(store.offset, store.tile), vector_of(store.tile)
    others = [c for atom, c in store.offset.terms if atom not in along] + [store.offset.constant]
    return (
        store.predicate == ALWAYS
        and lanes * store.buffer.dtype.itemsize >= LEAST_VECTOR_BYTES
        and all(coefficient % lanes == 0 for coefficient in others)
    )
