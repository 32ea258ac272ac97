"""Translates a kernel with layouts into the code of one thread, inside a Mosaic GPU kernel."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf

from fusedsl.backends.gpu.backend import is_in_registers
from fusedsl.backends.mosaic import nodes as extra
from fusedsl.backends.mosaic.codegen import copies, elementwise, memory, tensor_cores
from fusedsl.backends.mosaic.codegen.conversions import convert
from fusedsl.backends.mosaic.codegen.registers import (
    Register,
    Registers,
    Ssa,
    as_state,
    assembly,
    constant,
    converge,
    from_bits,
    from_state,
    from_words,
    instruction,
    integer,
    number,
    repeat,
    run_if,
    to_words,
    word_types,
)
from fusedsl.backends.mosaic.codegen.scope import Scope, Share
from fusedsl.backends.mosaic.layout import LANE_BITS, Layout
from fusedsl.backends.mosaic.nodes import ThreadKernel
from fusedsl.ir.dtypes import BOOL, F32, I32, I64
from fusedsl.ir.index import Index, Predicate
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Buffer, Load, Statement, Store, Value, walk
from fusedsl_primitives.mosaic import Place


def emit_program(kernel: ThreadKernel, place: Place) -> None:
    """Emit one program of a kernel, given its own number and arrays."""
    arrays = dict(
        zip([*kernel.inputs, *kernel.outputs], [*place.operands, *place.results], strict=True)
    )
    starts = {buffer: array.address for buffer, array in arrays.items()}
    starts |= {b: arith.addi(place.shared, integer(own.start)) for b, own in kernel.shared.items()}
    scope = Scope(place.thread, starts, lambda buffer, *box: arrays[buffer].tensor_map(*box))
    program = place.program
    for variable in reversed(kernel.grid[1:]):
        scope.variables[variable] = arith.remui(program, integer(variable.extent))
        program = arith.divui(program, integer(variable.extent))
    scope.variables.update(dict.fromkeys(kernel.grid[:1], program))
    _Emitter(kernel, scope).block(kernel.body)


class _Carry(NamedTuple):
    """Takes the buffers in registers that a block writes into it, and out of it."""

    save: Callable[[], list[Ssa]]
    restore: Callable[[Iterable[Ssa]], None]


class _Emitter:
    def __init__(self, kernel: ThreadKernel, scope: Scope) -> None:
        self.kernel, self.scope = kernel, scope
        self.first_thread = Layout.of(nodes.Tile(), [], kernel.threads).is_first_copy
        self.held: dict[Buffer, Registers] = {}  # the buffers in registers
        self.loaded: memory.Loaded = {}  # since the last statement that may have changed memory
        accesses = (s for s in walk(kernel.body) if isinstance(s, Load | Store))
        self.sizes = {x.buffer: len(kernel.layouts[x].points) for x in accesses}

    def block(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Value):
                self._define(statement, self.kernel.layouts[statement])
            else:
                self._run(statement)

    def _define(self, value: Value, layout: Layout) -> None:
        bits = tuple(bit for bit in layout.registers if bit.variable in value.tile)
        self.scope.values[value] = Share(bits, self._compute(value, layout))

    def _compute(self, value: Value, layout: Layout) -> Registers:
        scope = self.scope
        match value:
            case nodes.Constant(literal=literal):
                return [constant(literal)]
            case nodes.IndexValue(index=index):
                dtype = I32 if index.fits(31) else I64
                indices = (scope.index(x, 8 * dtype.itemsize) for x in scope.indices(index, layout))
                return convert([Register(x, dtype) for x in indices], value.dtype)
            case nodes.Mask(predicate=predicate):
                return [Register(scope.holds(x), BOOL) for x in scope.predicates(predicate, layout)]
            case nodes.Compute() | nodes.MultiplyAdd():
                operands = [scope.spread(operand, layout) for operand in value.arguments]
                return elementwise.apply(getattr(value, "operation", "fma"), operands, value.dtype)
            case nodes.TileReduce():
                return _fold(value, scope.spread(value.operand, layout), layout)
            case extra.Rounded(operand=operand):  # ties go away from zero, as in XLA's matmuls
                own = scope.spread(operand, layout)
                return [from_bits(instruction("cvt.rna.tf32.f32", I32, x.ssa), F32) for x in own]
            case extra.Mma():
                return tensor_cores.mma(scope, value, layout)
            case extra.Wgmma():
                return tensor_cores.start_wgmma(scope, value, layout)
            case extra.Operand():
                return []
            case Load(buffer=buffer) if is_in_registers(buffer):
                return self.held[buffer]
            case Load(buffer=buffer):
                is_constant = self.kernel.is_constant(buffer)
                fragments = tensor_cores.load_fragments(scope, value, layout)
                return fragments or memory.load(scope, value, layout, self.loaded, is_constant)
        raise NotImplementedError(type(value))

    def _run(self, statement: Statement) -> None:
        scope, layouts = self.scope, self.kernel.layouts
        match statement:
            case nodes.Allocate(buffer=buffer):
                if is_in_registers(buffer):
                    self.held[buffer] = [number(0, buffer.dtype)] * self.sizes[buffer]
                return
            case Store(buffer=buffer, value=value) if is_in_registers(buffer):
                self.held[buffer] = scope.spread(value, layouts[statement])
                return
        self.loaded = {}
        match statement:
            case Store():
                memory.store(scope, statement, layouts[statement])
            case nodes.ForLoop(variable=variable) if variable.extent == nodes.UNBOUNDED:
                self._loop_until_exit(statement)
            case nodes.ForLoop():
                self._loop(statement)
            case nodes.IfInRange():
                self._branch(statement)
            case extra.InitArrivals():
                copies.init_arrivals(scope, statement, self.first_thread)
                self._run(extra.Barrier(has_fence=False))
            case extra.BoxCopy():
                copies.copy_box(scope, statement, self.first_thread)
            case extra.WaitForBoxes():
                copies.wait_for_boxes(scope, statement)
            case extra.Copy():
                copies.copy_by_threads(scope, statement, layouts[statement])
            case extra.CommitCopies():
                assembly("cp.async.commit_group;")
            case extra.WaitForCopies(running=running):
                assembly(f"cp.async.wait_group {running};")
            case extra.WaitForProducts(products=products, running=running):
                converge()
                assembly(f"wgmma.wait_group.sync.aligned {running};")
                for product in products:
                    bits, results = scope.values[product]
                    scope.values[product] = Share(bits, tensor_cores.finish_wgmma(results))
            case extra.Barrier(has_fence=has_fence):
                converge()
                if has_fence:
                    assembly("fence.proxy.async.shared::cta;")
                assembly(f"bar.sync 0, {self.kernel.threads};")
            case _:
                raise NotImplementedError(type(statement))

    def _loop(self, loop: nodes.ForLoop) -> None:
        carry = self._carry_through(loop.body)
        made = scf.ForOp(*self._range_of(loop), carry.save())
        with ir.InsertionPoint(made.body), self.scope.nested():
            self.scope.variables[loop.variable] = made.induction_variable
            carry.restore(made.inner_iter_args)
            if any(isinstance(statement, extra.Mma) for statement in loop.body):
                # Unrolled, it would hold the addresses of all slots of a ring in registers at once.
                assembly('.pragma "nounroll";')
            self.block(loop.body)
            scf.YieldOp(carry.save())
        carry.restore(made.results)

    def _loop_until_exit(self, loop: nodes.ForLoop) -> None:
        """Emit `do { before; if (test) after } while (test)`, so `after` sees all values."""
        before, test, after = nodes.around_exit(loop)
        carry = self._carry_through(loop.body)

        def step(state: Sequence[Ssa]) -> tuple[Ssa, list[Ssa]]:
            with self.scope.nested():
                carry.restore(state)
                self.block(before)
                self._run_if(goes_on := self.scope.values[test].registers[0].ssa, after)
                return goes_on, carry.save()

        carry.restore(repeat(step, carry.save()))

    def _branch(self, branch: nodes.IfInRange) -> None:
        scope, variable = self.scope, branch.variable
        scope.variables[variable] = scope.index(branch.value)
        self._run_if(scope.holds(Predicate.within(branch.value, variable.extent)), branch.body)

    def _run_if(self, condition: Ssa, body: Sequence[Statement]) -> None:
        carry = self._carry_through(body)

        def taken(_: Sequence[Ssa]) -> list[Ssa]:
            with self.scope.nested():
                self.block(body)
                return carry.save()

        carry.restore(run_if(condition, taken, carry.save()))

    def _carry_through(self, body: Sequence[Statement]) -> _Carry:
        stored = {s.buffer for s in walk(body) if isinstance(s, Store)}
        before = dict(self.held)
        carried = [buffer for buffer in before if buffer in stored]

        def save() -> list[Ssa]:
            return [value for buffer in carried for value in as_state(self.held[buffer])]

        def restore(state: Iterable[Ssa]) -> None:
            values = iter(state)
            self.held = before | {buffer: from_state(values, before[buffer]) for buffer in carried}
            self.loaded = {}

        return _Carry(save, restore)

    def _range_of(self, loop: nodes.ForLoop) -> tuple[Ssa, Ssa, Ssa]:
        starts, stops = [Index(), *loop.starts()], [Index.of(loop.variable.extent), *loop.stops()]
        bits = 32 if all(index.fits(31) for index in (*starts, *stops)) else 64
        start = functools.reduce(arith.maxsi, (self.scope.index(x, bits) for x in starts))
        stop = functools.reduce(arith.minsi, (self.scope.index(x, bits) for x in stops))
        return start, stop, integer(1, bits)


def _fold(reduction: nodes.TileReduce, tile: Registers, layout: Layout) -> Registers:
    """Reduce pairwise, first in each thread and then across a warp. All lanes get the same bits."""

    def combine(first: Registers, second: Registers) -> Registers:
        return elementwise.apply(reduction.operation, [first, second], reduction.dtype)

    for place, bit in reversed(list(enumerate(layout.registers))):
        if bit.variable in reduction.axes:
            sides = ([x for n, x in enumerate(tile) if n >> place & 1 == side] for side in (0, 1))
            tile = combine(*sides)
    places = [n for n, bit in enumerate(layout.lanes) if bit and bit.variable in reduction.axes]
    if places:
        converge()
    if len(places) == LANE_BITS and (reduction.operation, reduction.dtype) == ("or", BOOL):
        vote = "vote.sync.any.pred $0, $1, -1;"
        return [Register(assembly(vote, [x.ssa], [x.ssa.type])[0], BOOL) for x in tile]
    for place in places:
        text = f"shfl.sync.bfly.b32 $0, $1, {1 << place}, 31, -1;"
        words = [assembly(text, [word], word_types(1))[0] for word in to_words(tile)]
        tile = combine(tile, from_words(words, reduction.dtype, len(tile)))
    return tile
