"""The two phases that no Fusion asks for: a copy of an array, and a constant."""

from dataclasses import dataclass, field

from fusedsl.backends.base import Backend
from fusedsl.ir.dtypes import DType
from fusedsl.ir.index import Index, Predicate, Var
from fusedsl.ir.nodes import Literal
from fusedsl.kernel.builder import Builder
from fusedsl.kernel.nodes import Buffer, Kernel, TileVar
from fusedsl.machine.facts import Target
from fusedsl.schedule.sizing import programs_for
from fusedsl.schedule.tiling import ceil_div, power_of_two_above


@dataclass(frozen=True)
class Moves:
    """Makes each of these kernels once, ready to be emitted."""

    backend: Backend
    name: str
    _copies: dict[tuple[int, DType], Kernel] = field(default_factory=dict)

    def copy(self, size: int, dtype: DType) -> Kernel:
        if (size, dtype) not in self._copies:
            kernel = _copy(size, dtype, self.backend.target)
            self._copies[size, dtype] = self.backend.legalize(kernel, f"{self.name}_copy")
        return self._copies[size, dtype]


def _copy(size: int, dtype: DType, target: Target) -> Kernel:
    source = Buffer("source", dtype, (size,), is_read_only=True)
    result, builder = Buffer("copy", dtype, (size,)), Builder()
    lanes = min(power_of_two_above(size), target.access_bytes // dtype.itemsize)
    vectors = ceil_div(size, lanes)
    span = ceil_div(vectors, programs_for(2 * source.nbytes, target))
    program, step = Var("program", ceil_div(vectors, span)), Var("step", span)
    at = (Index.of(program) * span + Index.of(step)) * lanes + Index.of(TileVar.at(0, lanes, True))
    inside = Predicate.within(at, size)
    with builder.loop(step):
        builder.store(result, at, builder.load(source, at, inside), inside)
    return Kernel((source,), (result,), (program,), builder.finish())


def constant(literal: Literal) -> Kernel:
    """Return a kernel that writes one number."""
    result, builder = Buffer("constant", literal.dtype, ()), Builder()
    builder.store(result, Index(), builder.literal(literal))
    return Kernel((), (result,), (), builder.finish())
