"""The parts of Mosaic GPU that are private, or differ between versions. It is slow to import."""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import arith, llvm, math, vector
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

Instruction = Callable[..., Any]  # from scalars in MLIR to one of the first's type

_THREADS = 128  # of a program
_VECTOR_BYTES = 16

_INTERPRETER = threading.Lock()  # its memory is the process's
_INTERPRETS_WGMMA = hasattr(jaxpr_interpret.JaxprInterpreter, "_interpret_run_state_p")


class DataRaceError(AssertionError):
    """The interpreter saw two accesses to one element that nothing orders."""


class Factor(NamedTuple):
    matrix: Any  # a reference to shared memory, or an array
    is_transposed: bool


def assembly(text: str, constraints: str) -> Instruction:
    return lambda *operands: llvm.inline_asm(operands[0].type, operands, text, constraints)


def library(name: str) -> Instruction:
    """Return an operation of MLIR's math dialect, which becomes a call of NVIDIA's libdevice."""
    return getattr(math, name)


def _on_registers(instruction: Instruction, *registers: Any) -> Any:
    if not isinstance(kind := registers[0].type, ir.VectorType):
        return instruction(*registers)
    lanes = ([vector.extract(x, [], [i]) for x in registers] for i in range(kind.shape[0]))
    return vector.from_elements(kind, [instruction(*lane) for lane in lanes])


def elementwise(instruction: Instruction, operands: Sequence[jax.Array], layout: Any) -> jax.Array:
    on_registers = functools.partial(_on_registers, instruction)
    result = plgpu.ShapeDtypeStruct(operands[0].shape, operands[0].dtype, layout)
    inlined = plgpu.inline_mgpu(arg_types=[layout] * len(operands), return_type=result)
    return inlined(lambda _, first, *others: first._pointwise(on_registers, *others))(*operands)


def map_in_place(instruction: Instruction, ref: Any, transforms: tuple[Any, ...]) -> None:
    """Apply `instruction` to each element of `ref`, which lies in shared memory by `transforms`.

    Threads take vectors in the order of their addresses, so no swizzle can cause a bank conflict.
    """
    size, lanes = int(np.prod(ref.shape)), _VECTOR_BYTES // ref.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=[plgpu.RefType(transforms)])
    def apply(_: Any, tiled: Any) -> None:
        flat, index = mgpu.memref_reshape(tiled, (size,)), ir.IndexType.get()
        kind = ir.VectorType.get((lanes,), flat.type.element_type)
        own = arith.muli(arith.index_cast(index, mgpu.thread_idx()), mgpu.c(lanes, index))
        for start in range(0, size, _THREADS * lanes):
            place = arith.addi(own, mgpu.c(start, index))
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, place, mgpu.c(size, index))):
                values = vector.load(kind, flat, [place])
                vector.store(_on_registers(instruction, values), flat, [place])

    apply(ref)


def load(ref: Any, layout: Any) -> jax.Array:
    index = inspect.signature(plgpu.load).parameters.get("idx")
    whole = [...] if index and index.default is index.empty else []
    return plgpu.load(ref, *whole, layout=layout, optimized=False)


def store(ref: Any, block: jax.Array, is_swizzled: bool) -> None:
    """Store a tile. From JAX 0.12 on, plain assignment refuses one that fills no cache line."""
    if hasattr(primitives, "store"):
        primitives.store(ref, block, optimized=is_swizzled)
    else:
        ref[...] = block


def copy_out_by_tensor_map(
    source: Any, array: Any, starts: Sequence[jax.Array], extents: Sequence[int]
) -> None:
    """Start a TMA copy from shared memory into a box of `array`, which stops at each axis's edge.

    For a contiguous box `copy_smem_to_gmem` emits a flat copy, which stops only at the array's
    end, and it has no option against that. `source` lacks the box's sides of length one.
    """
    scalars = [plgpu.Layout.WG_SPLAT(())] * len(starts)

    @plgpu.inline_mgpu(arg_types=[plgpu.RefType(), plgpu.RefType(), *scalars])
    def copy(launch: Any, source: Any, array: Any, *starts: Any) -> None:
        indices = (arith.index_cast(ir.IndexType.get(), x.registers.item()) for x in starts)
        box = tuple(x if n == 1 else mgpu.ds(x, n) for x, n in zip(indices, extents, strict=True))
        zeros = plgpu.OOBFillMode.ZEROS
        launch.async_copy(src_ref=source, dst_ref=array, gmem_slice=box, oob_mode=zeros)

    copy(source, array, *starts)


def multiply(total: jax.Array, left: Factor, right: Factor, interpreted: bool) -> jax.Array:
    """Return `total + left @ right` by wgmma, which has finished reading when this returns.

    The interpreter sees no races in a wgmma, so there the operands are read in the plain way too.
    Before JAX 0.12 it cannot start one from a value at all.
    """
    if interpreted:
        a, b = (x[...].T if is_transposed else x[...] for x, is_transposed in (left, right))
        if not _INTERPRETS_WGMMA:
            return total + jax.lax.dot(a, b, preferred_element_type=total.dtype)
    a, b = (x.transpose((1, 0)) if is_transposed else x for x, is_transposed in (left, right))
    return pl.run_state(lambda sums: plgpu.wgmma(sums, a, b))(plgpu.ACC.init(total))


def interpret(call: Callable[..., Any], results: Any, *operands: jax.Array) -> Any:
    """Run `call(parameters, *operands)` in the interpreter, which looks for races as it goes.

    The interpreter has ordered effects, and a lowering rule cannot add any: hence the callback.
    """
    compiled = jax.jit(lambda *xs: call(InterpretGPUParams(detect_races=True), *xs))

    def on_host(*arrays: Any) -> Any:
        with _INTERPRETER:
            try:
                outputs = jax.tree.map(np.asarray, compiled(*map(np.asarray, arrays)))
                if gpu_callbacks.get_races().races_found:
                    raise DataRaceError("the kernel has a data race")
                return outputs
            finally:
                gpu_callbacks.reset_gpu_interpret_mode_state()

    return jax.pure_callback(on_host, results, *operands)
