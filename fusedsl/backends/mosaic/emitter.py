"""From a kernel with windows and copies to a Pallas kernel for Mosaic GPU.

A program is one warpgroup. Each buffer is passed once for each shape in which it is seen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from fusedsl.backends.gpu import elementwise as interpreted
from fusedsl.backends.gpu.folds import ON_BOOL, fold_axis
from fusedsl.backends.mosaic import elementwise
from fusedsl.backends.mosaic.layouts import layout_of
from fusedsl.backends.pallas import SCALAR, Emitter, resized
from fusedsl.ir.dtypes import BOOL, I32, DType
from fusedsl.ir.index import Index
from fusedsl.ir.predicate import Predicate
from fusedsl.kernel import copy_nodes, nodes
from fusedsl.kernel.copy_nodes import Barrier, SharedFactor, Swizzled, WarpgroupKernel
from fusedsl.kernel.nodes import Buffer, Memory, Statement, Tile, TileVar
from fusedsl.kernel.tiles import in_order, shape_of
from fusedsl.kernel.windows import BLOCK_ROWS, Window
from fusedsl_primitives import mosaic, plain_settings

Shape = tuple[int, ...]
View = tuple[Buffer, Shape]

FOLDS: dict[str, Callable[..., jax.Array]] = {
    "add": lax.reduce_sum,
    "max": lax.reduce_max,
    "min": lax.reduce_min,
}
# Ties go away from zero, as they do in Triton's products.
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
    """The shape to pass for each. The interpreter's copies run past edges, so it gets room."""
    views: dict[View, Shape] = {}
    for statement in nodes.walk(kernel.body):
        window = getattr(statement, "window", None)
        if window and window.buffer.memory is Memory.GLOBAL:
            view = (window.buffer, window.shape)
            views.setdefault(view, window.shape)
            if interpret and isinstance(statement, copy_nodes.Copy):
                sides = zip(window.starts, window.extents, views[view], strict=True)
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


class _MosaicEmitter(Emitter):
    """The interpreter knows no layouts, and cannot reshape a reference."""

    def __init__(self, kernel: WarpgroupKernel, refs: dict[Any, Any], interpret: bool) -> None:
        super().__init__(kernel, lax.axis_index("program"))
        self.placements, self.refs, self.interpret = kernel.placements, refs, interpret

    def _layout(self, tile: Tile) -> Any:
        return layout_of(tuple(self.placements[variable] for variable in in_order(tile)))

    def _placed(self, block: jax.Array, tile: Tile) -> jax.Array:
        """Right after the operation that made `block`, which takes the layout as a hint."""
        return block if self.interpret or not tile else plgpu.layout_cast(block, self._layout(tile))

    def spread(self, block: jax.Array, own: Tile, tile: Tile) -> jax.Array:
        return block if own == tile else self._placed(super().spread(block, own, tile), tile)

    def iota(self, variable: TileVar) -> jax.Array:
        return self._placed(super().iota(variable), Tile([variable]))

    def apply(
        self, operation: str, operands: Sequence[jax.Array], dtype: DType, tile: Tile
    ) -> jax.Array:
        if self.interpret:
            return interpreted.apply(operation, operands, dtype, interpret=True)
        return elementwise.apply(
            operation, operands, dtype, self._layout(tile), lambda x: self.spread(x, SCALAR, tile)
        )

    def fold(self, operation: str, block: jax.Array, axis: int) -> jax.Array:
        if self.interpret:
            return fold_axis(operation, block, axis, interpret=True)
        if block.dtype == BOOL:
            return FOLDS[ON_BOOL[operation]](block.astype(I32), (axis,)) != 0
        return FOLDS[operation](block, (axis,))

    def load(self, load: nodes.Load) -> jax.Array:
        assert isinstance(load, copy_nodes.WindowLoad)
        ref = self._box(load.window, clamp=bool(load.predicate.margins))
        if self.interpret or not load.tile:
            block = ref[...].reshape(shape_of(load.tile))
            return block != 0 if load.dtype == BOOL else block
        return mosaic.load(ref, self._layout(load.tile))

    def store(self, store: nodes.Store, block: jax.Array) -> None:
        assert isinstance(store, copy_nodes.WindowStore)
        ref = self._box(store.window)
        block, is_swizzled = block.reshape(ref.shape), isinstance(store.buffer, Swizzled)
        self._when(store.predicate, lambda: mosaic.store(ref, block, is_swizzled))

    def statement(self, statement: Statement) -> None:
        match statement:
            case copy_nodes.Copy():
                self._when(statement.predicate, lambda: self._copy(statement))
            case copy_nodes.Wait(barrier=barrier, slot=slot):
                plgpu.barrier_wait(self.refs[barrier].at[self._position(slot)])
            case copy_nodes.Commit():
                plgpu.commit_smem()
            case copy_nodes.Drain():
                plgpu.wait_smem_to_gmem(0)
            case copy_nodes.TensorProduct():
                self.values[statement] = self._multiply(statement)
            case copy_nodes.Rounded(operand=operand):
                self.values[statement] = self._rounded(operand)
            case copy_nodes.RoundInPlace(window=window):
                self._round_in_place(window)
            case Barrier() | SharedFactor():
                pass
            case _:
                super().statement(statement)

    def _rounded(self, value: nodes.Value) -> jax.Array:
        """The interpreter keeps every bit of a factor, as Triton's does."""
        block, layout = self.values[value], self._layout(value.tile)
        return block if self.interpret else mosaic.elementwise(_TO_TF32, [block], layout)

    def _round_in_place(self, window: Window) -> None:
        ref = self._box(window)
        if self.interpret:  # it only looks for races here
            ref[...] = ref[...]
        else:
            mosaic.map_in_place(_TO_TF32, ref, _transforms(cast(Swizzled, window.buffer)))

    def _multiply(self, product: copy_nodes.TensorProduct) -> jax.Array:
        rows, columns = in_order(product.tile)
        left = self._factor(product.left, (rows, product.axis))
        right = self._factor(product.right, (product.axis, columns))
        total = self.over(product.total, product.tile)
        return self._placed(mosaic.multiply(total, left, right, self.interpret), product.tile)

    def _factor(self, factor: nodes.Value, axes: tuple[TileVar, TileVar]) -> mosaic.Factor:
        if isinstance(factor, SharedFactor):
            return mosaic.Factor(self._box(factor.window), is_transposed=factor.axes != axes)
        return mosaic.Factor(self.values[factor], is_transposed=False)

    def _copy(self, copy: copy_nodes.Copy) -> None:
        slot = self._position(copy.slot)
        window, near = copy.window, self.refs[copy.shared].at[slot]
        match copy:
            case copy_nodes.CopyIn(barrier=barrier):
                far, arrival = self._box(window), self.refs[barrier].at[slot]
                plgpu.copy_gmem_to_smem(far, near, arrival, oob_mode=plgpu.OOBFillMode.ZEROS)
            case copy_nodes.CopyOut(forces_tensor_map=True) if not self.interpret:
                starts = [self._position(start) for start in window.starts]
                view = self.refs[window.buffer, window.shape]
                mosaic.copy_out_by_tensor_map(near, view, starts, window.extents)
            case _:
                plgpu.copy_smem_to_gmem(near, self._box(window))

    def _when(self, predicate: Predicate, action: Callable[[], None]) -> None:
        if predicate.margins:
            pl.when(self.holds(predicate, SCALAR))(action)
        else:
            action()

    def _position(self, index: Index) -> jax.Array:
        """Never a literal: with one, Pallas refuses a box that reaches past the edge."""
        return lax.add(self.index(index, SCALAR), self.number(0))

    def _box(self, window: Window, clamp: bool = False) -> Any:
        """A reference, without the window's sides of length one."""
        starts = [self._position(start) for start in window.starts]
        if window.buffer.memory is Memory.SHARED:
            return self._slot(self.refs[window.buffer], window, starts[0])
        sides = []
        for start, extent, length in zip(starts, window.extents, window.shape, strict=True):
            if clamp:
                start = lax.max(lax.min(start, self.number(length - extent)), self.number(0))
            sides.append(start if extent == 1 else pl.ds(start, extent))
        return self.refs[window.buffer, window.shape].at[tuple(sides)]

    def _slot(self, ref: Any, window: Window, slot: jax.Array) -> Any:
        if not self.interpret and ref.shape != window.shape:
            return ref.reshape(window.shape).at[slot]
        is_element = ref.shape[0] != window.shape[0]
        return ref.at[jnp.unravel_index(slot, ref.shape) if is_element else slot]
