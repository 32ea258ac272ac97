"""Translates a kernel with boxes and TMA copies to Pallas for Mosaic GPU.

A program is one warpgroup. Each buffer is passed once for each shape in which it is seen.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from fusedsl.backends.gpu import elementwise as interpreted
from fusedsl.backends.gpu.pallas import FOLDS, SCALAR, Emitter, resized
from fusedsl.backends.mosaic import elementwise
from fusedsl.backends.mosaic import nodes as extra
from fusedsl.backends.mosaic.boxes import BLOCK_ROWS, Box
from fusedsl.backends.mosaic.nodes import Barrier, SharedOperand, Swizzled, WarpgroupKernel
from fusedsl.ir.dtypes import BOOL, FLOATS, I32, DType
from fusedsl.ir.index import Index, Predicate
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Buffer, Memory, Statement, Tile, TileVar
from fusedsl.kernel.tiles import in_order, shape_of
from fusedsl_primitives import mosaic, plain_settings

Shape = tuple[int, ...]
View = tuple[Buffer, Shape]

_WARP_BITS = 2
# Ties go away from zero, as they do in Triton's matmuls.
_TO_TF32 = mosaic.assembly(
    "{ .reg .b32 bits; cvt.rna.tf32.f32 bits, $1; mov.b32 $0, bits; }", "=f,f"
)


def launch(
    kernel: WarpgroupKernel, name: str, interpret: bool, *operands: jax.Array
) -> list[jax.Array]:
    views = _views(kernel, interpret)
    given = dict(zip(kernel.inputs, operands, strict=True))
    read = [view for view in views if view[0] in given]
    written = [next(view for view in views if view[0] is buffer) for buffer in kernel.outputs]
    scratch = _scratch(kernel)
    types = [jax.ShapeDtypeStruct(views[view], view[0].dtype) for view in written]

    def body(*refs: Any) -> None:
        named = dict(zip([*read, *written, *scratch], refs, strict=True))
        with plain_settings(x64=False):
            _MosaicEmitter(kernel, named, interpret).block(kernel.body)

    def call(parameters: Any, *arrays: jax.Array) -> Any:
        return plgpu.kernel(
            body,
            out_type=types,
            scratch_types=list(scratch.values()),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            grid=(kernel.programs,),
            grid_names=("program",),
            kernel_name=name,
            interpret=parameters,
        )(*arrays)

    given |= {b: x.astype(I32) for b, x in given.items() if b.dtype == BOOL}  # single flags
    arrays = [resized(given[b].reshape(shape), views[b, shape]) for b, shape in read]
    results = mosaic.interpret(call, types, *arrays) if interpret else call(None, *arrays)
    pairs = zip(results, written, strict=True)
    return [resized(result, shape).reshape(buffer.shape) for result, (buffer, shape) in pairs]


def _views(kernel: WarpgroupKernel, interpret: bool) -> dict[View, Shape]:
    """Return the shape to pass for each view. The interpreter copies past edges, so gets room."""
    views: dict[View, Shape] = {}
    for statement in nodes.walk(kernel.body):
        box = getattr(statement, "box", None)
        if box and box.buffer.memory is Memory.GLOBAL:
            view = (box.buffer, box.shape)
            views.setdefault(view, box.shape)
            if interpret and isinstance(statement, extra.Copy):
                sides = zip(box.starts, box.extents, views[view], strict=True)
                views[view] = tuple(max(start.bounds[1] + n, known) for start, n, known in sides)
    return views


def _scratch(kernel: WarpgroupKernel) -> dict[Buffer | Barrier, Any]:
    scratch: dict[Buffer | Barrier, Any] = {}
    for statement in kernel.body:
        match statement:
            case nodes.Allocate(buffer=Swizzled(shape=shape, dtype=dtype) as buffer):
                scratch[buffer] = plgpu.SMEM(shape, dtype, transforms=_transforms(buffer))
            case nodes.Allocate(buffer=Buffer(memory=Memory.SHARED) as buffer):
                scratch[buffer] = plgpu.SMEM(buffer.shape, buffer.dtype)
            case Barrier(slots=slots, copies=copies):
                scratch[statement] = plgpu.Barrier(num_arrivals=copies, num_barriers=slots)
    return scratch


def _transforms(buffer: Swizzled) -> tuple[Any, ...]:
    blocks = plgpu.TilingTransform((BLOCK_ROWS, buffer.swizzle // buffer.dtype.itemsize))  # type: ignore[abstract]
    return blocks, plgpu.SwizzleTransform(buffer.swizzle)  # type: ignore[abstract]


@functools.cache
def _layout_of(layouts: tuple[extra.ThreadLayout | extra.Fragment, ...]) -> Any:
    """Return the layout of a tile whose dimensions have these layouts."""
    if not layouts:
        return plgpu.Layout.WG_SPLAT(())
    if threads := [layout for layout in layouts if isinstance(layout, extra.ThreadLayout)]:
        return _tiled(threads)
    absent = [fragment.value for fragment in extra.Fragment if fragment not in layouts]
    return plgpu.Layout.WGMMA.reduce(*absent) if absent else plgpu.Layout.WGMMA


def _tiled(layouts: list[extra.ThreadLayout]) -> Any:
    rank = len(layouts)

    def covered(bits: int) -> tuple[int, ...]:
        """Return the shape that the threads cover whose numbers have only so many bits."""
        return tuple(p.vector << sum(bit < bits for bit in p.bits) for p in layouts)

    def dimension(bit: int) -> Any:
        owners = [axis for axis, layout in enumerate(layouts) if bit in layout.bits]
        return owners[0] - (bit + 2) * rank if owners else plgpu.Replicated(2)

    # Each bit gets a tiled dimension of its own. Mosaic compares layouts by their spelling, and
    # only so is the layout that a reduction leaves spelled like that of the smaller tile.
    tiling = plgpu.Tiling(tuple(map(covered, range(extra.THREAD_BITS, -1, -1))))
    dimensions = tuple(map(dimension, reversed(range(extra.THREAD_BITS))))
    warps, lanes = dimensions[:_WARP_BITS], dimensions[_WARP_BITS:]
    loose: Any = plgpu.Layout.TILED(tiling, warps, lanes, -1, _check_canonical=False)
    exact = loose.to_mgpu().canonicalize()
    return plgpu.Layout.TILED(exact.tiling, exact.warp_dims, exact.lane_dims, exact.vector_dim)


class _MosaicEmitter(Emitter):
    """The interpreter knows no layouts, and cannot reshape a reference."""

    def __init__(self, kernel: WarpgroupKernel, refs: dict[Any, Any], interpret: bool) -> None:
        super().__init__(kernel, lax.axis_index("program"), interpret)
        self.layouts, self.refs = kernel.layouts, refs

    def _layout(self, tile: Tile) -> Any:
        return _layout_of(tuple(self.layouts[variable] for variable in in_order(tile)))

    def _with_layout(self, block: jax.Array, tile: Tile) -> jax.Array:
        """Set the layout of a new `block`. The operation that made it takes that as a hint."""
        return block if self.interpret or not tile else plgpu.layout_cast(block, self._layout(tile))

    def spread(self, block: jax.Array, own: Tile, tile: Tile) -> jax.Array:
        return block if own == tile else self._with_layout(super().spread(block, own, tile), tile)

    def iota(self, variable: TileVar) -> jax.Array:
        return self._with_layout(super().iota(variable), Tile([variable]))

    def apply(
        self, operation: str, operands: Sequence[jax.Array], dtype: DType, tile: Tile
    ) -> jax.Array:
        if self.interpret:
            return interpreted.apply(operation, operands, dtype, interpret=True)
        fill = functools.partial(self.spread, own=SCALAR, tile=tile)
        return elementwise.apply(operation, operands, dtype, self._layout(tile), fill)

    def fold(self, operation: str, block: jax.Array, axis: int) -> jax.Array:
        if block.dtype in FLOATS and not self.interpret:
            return FOLDS[operation](block, (axis,))
        return super().fold(operation, block, axis)

    def load(self, load: nodes.Load) -> jax.Array:
        assert isinstance(load, extra.BoxLoad)
        ref = self._box(load.box, clamp=bool(load.predicate.constraints))
        if self.interpret or not load.tile:
            block = ref[...].reshape(shape_of(load.tile))
            return block != 0 if load.dtype == BOOL else block
        return mosaic.load(ref, self._layout(load.tile))

    def store(self, store: nodes.Store, block: jax.Array) -> None:
        assert isinstance(store, extra.BoxStore)
        ref = self._box(store.box)
        block, is_swizzled = block.reshape(ref.shape), isinstance(store.buffer, Swizzled)
        self._when(store.predicate, lambda: mosaic.store(ref, block, is_swizzled))

    def statement(self, statement: Statement) -> None:
        match statement:
            case extra.Copy():
                self._when(statement.predicate, lambda: self._copy(statement))
            case extra.Wait(barrier=barrier, slot=slot):
                plgpu.barrier_wait(self.refs[barrier].at[self._position(slot)])
            case extra.Commit():
                plgpu.commit_smem()
            case extra.Drain():
                plgpu.wait_smem_to_gmem(0)
            case extra.Wgmma():
                self.values[statement] = self._wgmma(statement)
            case extra.Rounded(operand=operand):
                self.values[statement] = self._round(operand)
            case extra.RoundInPlace(box=box):
                self._round_in_place(box)
            case Barrier() | SharedOperand():
                pass
            case _:
                super().statement(statement)

    def _round(self, value: nodes.Value) -> jax.Array:
        """Round to TF32. The interpreter keeps every bit of an operand, as Triton's does."""
        block, layout = self.values[value], self._layout(value.tile)
        return block if self.interpret else mosaic.elementwise(_TO_TF32, [block], layout)

    def _round_in_place(self, box: Box) -> None:
        ref = self._box(box)
        if self.interpret:  # it only looks for races here
            ref[...] = ref[...]
        else:
            mosaic.map_in_place(_TO_TF32, ref, _transforms(cast(Swizzled, box.buffer)))

    def _wgmma(self, matmul: extra.Wgmma) -> jax.Array:
        rows, columns = in_order(matmul.tile)
        left = self._operand(matmul.left, (rows, matmul.axis))
        right = self._operand(matmul.right, (matmul.axis, columns))
        total = self.over(matmul.total, matmul.tile)
        return self._with_layout(mosaic.multiply(total, left, right, self.interpret), matmul.tile)

    def _operand(self, operand: nodes.Value, axes: tuple[TileVar, TileVar]) -> mosaic.Factor:
        if isinstance(operand, SharedOperand):
            return mosaic.Factor(self._box(operand.box), is_transposed=operand.axes != axes)
        return mosaic.Factor(self.values[operand], is_transposed=False)

    def _copy(self, copy: extra.Copy) -> None:
        slot = self._position(copy.slot)
        box, near = copy.box, self.refs[copy.shared].at[slot]
        match copy:
            case extra.CopyIn(barrier=barrier):
                far, arrival = self._box(box), self.refs[barrier].at[slot]
                plgpu.copy_gmem_to_smem(far, near, arrival, oob_mode=plgpu.OOBFillMode.ZEROS)
            case extra.CopyOut() if box.needs_tensor_map and not self.interpret:
                starts = [self._position(start) for start in box.starts]
                view = self.refs[box.buffer, box.shape]
                mosaic.copy_out_by_tensor_map(near, view, starts, box.extents)
            case _:
                plgpu.copy_smem_to_gmem(near, self._box(box))

    def _when(self, predicate: Predicate, action: Callable[[], None]) -> None:
        if predicate.constraints:
            pl.when(self.holds(predicate, SCALAR))(action)
        else:
            action()

    def _position(self, index: Index) -> jax.Array:
        """Compute an index, but never as a literal: Pallas would refuse a box past the edge."""
        return lax.add(self.index(index, SCALAR), self.number(0))

    def _box(self, box: Box, clamp: bool = False) -> Any:
        """Return a reference to `box`, without its sides of length one."""
        starts = [self._position(start) for start in box.starts]
        if box.buffer.memory is Memory.SHARED:
            return self._slot(self.refs[box.buffer], box, starts[0])
        sides = []
        for start, extent, length in zip(starts, box.extents, box.shape, strict=True):
            if clamp:
                start = lax.max(lax.min(start, self.number(length - extent)), self.number(0))
            sides.append(start if extent == 1 else pl.ds(start, extent))
        return self.refs[box.buffer, box.shape].at[tuple(sides)]

    def _slot(self, ref: Any, box: Box, slot: jax.Array) -> Any:
        if not self.interpret and ref.shape != box.shape:
            return ref.reshape(box.shape).at[slot]
        is_element = ref.shape[0] != box.shape[0]
        return ref.at[jnp.unravel_index(slot, ref.shape) if is_element else slot]
