"""The kernel IR's nodes for a GPU that has no masks, but shared memory and a copy engine.

A copy runs beside the program. One that goes by a tensor map reads zeros outside its view, and
writes nothing there. A flat one knows no axes, and stops only at the end of its buffer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusedsl.ir.index import Index
from fusedsl.ir.predicate import Predicate
from fusedsl.kernel.nodes import Buffer, Contract, Kernel, Load, Statement, Store, TileVar, Value
from fusedsl.kernel.threads import Placements
from fusedsl.kernel.windows import Window


@dataclass(frozen=True, eq=False)
class WindowLoad(Load):
    """Its predicate is the same in every lane, and where it holds `window` is inside its view."""

    window: Window


@dataclass(frozen=True, eq=False)
class WindowStore(Store):
    """Its predicate is the same in every lane, and where it holds `window` is inside its view."""

    window: Window = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class Swizzled(Buffer):
    """Slots of matrices in shared memory, laid out for tensor cores."""

    swizzle: int = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class FactorLoad(Load):
    """A matrix that only tensor cores read, which is zero where `real` fails."""

    axes: tuple[TileVar, ...]  # in the order of memory
    swizzle: int
    real: Predicate


@dataclass(frozen=True, eq=False)
class ComputedFactor(Value):
    """`operand`, moved from registers to where tensor cores can read it."""

    operand: Value
    swizzle: int

    @property
    def arguments(self) -> Sequence[Value]:
        return (self.operand,)


@dataclass(frozen=True, eq=False)
class SharedFactor(WindowLoad):
    """Names a slot of a `Swizzled` buffer. The products that use it read it when they run."""

    axes: tuple[TileVar, ...]


@dataclass(frozen=True, eq=False)
class Rounded(Value):
    """The nearest TF32 number to a float32. Tensor cores would drop the other bits instead."""

    operand: Value

    @property
    def arguments(self) -> Sequence[Value]:
        return (self.operand,)


@dataclass(frozen=True, eq=False)
class RoundInPlace(Statement):
    """Rounds a slot of float32 factors in shared memory to TF32, once a copy has filled it."""

    window: Window

    @property
    def indices(self) -> Sequence[Index]:
        return self.window.starts


@dataclass(frozen=True, eq=False)
class TensorProduct(Contract):
    """`total` plus a product, by tensor cores. `left` has its rows, and may lie in registers."""

    total: Value

    @property
    def arguments(self) -> Sequence[Value]:
        return self.left, self.right, self.total


@dataclass(frozen=True, eq=False)
class Barrier(Statement):
    """Declares a barrier for each slot of a ring. One opens when `copies` have arrived at it."""

    name: str
    slots: int
    copies: int


@dataclass(frozen=True, eq=False)
class Copy(Statement):
    """Starts if `predicate` holds. The first axis of `shared` counts its slots."""

    window: Window
    shared: Buffer
    slot: Index
    predicate: Predicate

    @property
    def indices(self) -> Sequence[Index]:
        return (*self.window.starts, self.slot, *self.predicate.margins)

    @property
    def is_flat(self) -> bool:
        """Tells whether JAX emits a flat copy for it, and not one by a tensor map."""
        return False


@dataclass(frozen=True, eq=False)
class CopyIn(Copy):
    barrier: Barrier


@dataclass(frozen=True, eq=False)
class CopyOut(Copy):
    forces_tensor_map: bool

    @property
    def is_flat(self) -> bool:
        return self.window.is_one_run and not self.forces_tensor_map


@dataclass(frozen=True, eq=False)
class Wait(Statement):
    """Until the copies into this slot have arrived."""

    barrier: Barrier
    slot: Index

    @property
    def indices(self) -> Sequence[Index]:
        return (self.slot,)


@dataclass(frozen=True, eq=False)
class Commit(Statement):
    """Orders the program's accesses to shared memory before the copies that it starts next."""


@dataclass(frozen=True, eq=False)
class Drain(Statement):
    """Waits for every copy out of shared memory."""


@dataclass(frozen=True, eq=False)
class WarpgroupKernel(Kernel):
    """A kernel whose programs have 128 threads, and reach memory only through windows."""

    placements: Placements = field(kw_only=True)
