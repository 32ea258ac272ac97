"""Translates a kernel to Pallas for Triton. A tile is a block, and every access is masked."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from fusedsl.backends.gpu.pallas import Emitter, index_type, resized
from fusedsl.backends.triton.elementwise import apply, block_triton_rewrites
from fusedsl.backends.triton.passes.launch import TritonKernel
from fusedsl.ir.dtypes import I64, DType
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Buffer, Statement, Tile, Value
from fusedsl_primitives import plain_settings


def launch(
    kernel: TritonKernel, name: str, interpret: bool, *operands: jax.Array
) -> list[jax.Array]:
    def body(*refs: Any) -> None:
        with plain_settings(x64=_needs_x64(kernel)):
            _TritonEmitter(kernel, refs, interpret).block(kernel.body)

    call = pl.pallas_call(
        body,
        out_shape=[jax.ShapeDtypeStruct((_length(b),), b.dtype) for b in kernel.outputs],
        grid=(kernel.programs,),
        compiler_params=plt.CompilerParams(num_warps=kernel.warps, num_stages=kernel.stages),
        input_output_aliases=kernel.alias_numbers,
        interpret=interpret,
        name=name,
    )
    given = zip(operands, kernel.inputs, strict=True)
    arrays = [resized(x.reshape(-1), (_length(buffer),)) for x, buffer in given]
    results = zip(call(*arrays), kernel.outputs, strict=True)
    return [resized(flat, (b.size,)).reshape(b.shape) for flat, b in results]


def _needs_x64(kernel: TritonKernel) -> bool:
    values = (x for x in nodes.walk(kernel.body) if isinstance(x, Value))
    return index_type(kernel) == I64 or any(value.dtype.itemsize == 8 for value in values)


def _length(buffer: Buffer) -> int:
    """Return the length to pass: Pallas narrows offsets to int32 unless it has over 2^32 bytes."""
    return 2**32 + 1 if buffer.size > 2**31 and buffer.nbytes <= 2**32 else buffer.size


def _finished_matmuls(kernel: TritonKernel) -> set[Value]:
    """Find matmuls of one K tile. Triton would start their sums from whatever is added later."""
    computes = (s for s in nodes.walk(kernel.body) if isinstance(s, nodes.Compute))
    sums = (compute for compute in computes if compute.operation == "add")
    return {s for s in sums if set(map(type, s.operands)) == {nodes.Contract, nodes.Constant}}


class _TritonEmitter(Emitter):
    def __init__(self, kernel: TritonKernel, refs: Sequence[Any], interpret: bool) -> None:
        super().__init__(kernel, pl.program_id(0), interpret)
        self.sealed = _finished_matmuls(kernel)
        self.refs = dict(zip([*kernel.inputs, *kernel.outputs], refs, strict=True))

    def statement(self, statement: Statement) -> None:
        super().statement(statement)
        if isinstance(statement, Value) and statement in self.sealed and not self.interpret:
            self.values[statement] = block_triton_rewrites(self.values[statement])

    def apply(
        self, operation: str, operands: Sequence[jax.Array], dtype: DType, tile: Tile
    ) -> jax.Array:
        return apply(operation, operands, dtype, self.interpret)

    def load(self, load: nodes.Load) -> jax.Array:
        offsets, mask = self._offsets_and_mask(load)
        other = None if mask is None else jnp.zeros(offsets.shape, load.dtype)
        return plt.load(self.refs[load.buffer].at[offsets], mask=mask, other=other)

    def store(self, store: nodes.Store, block: jax.Array) -> None:
        offsets, mask = self._offsets_and_mask(store)
        if mask is not None and self.interpret:
            # The interpreter writes old values back in masked lanes, over what other lanes store.
            offsets = jnp.where(mask, offsets, store.buffer.size)
        plt.store(self.refs[store.buffer].at[offsets], block, mask=mask)

    def _offsets_and_mask(
        self, access: nodes.Load | nodes.Store
    ) -> tuple[jax.Array, jax.Array | None]:
        mask = self.holds(access.predicate, access.tile) if access.predicate.constraints else None
        return self.index(access.offset, access.tile), mask
