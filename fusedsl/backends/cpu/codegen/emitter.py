"""Translates a legalized kernel to LLVM IR. A tile becomes a few vectors, called its chunks."""

from collections.abc import Sequence

from fusedsl.backends.cpu.codegen import indices
from fusedsl.backends.cpu.codegen.arithmetic import multiply_add
from fusedsl.backends.cpu.codegen.code import Code, Definitions, Vec, constant
from fusedsl.backends.cpu.codegen.indices import Chunk, chunks_of, shuffle
from fusedsl.backends.cpu.codegen.launches import Launches
from fusedsl.backends.cpu.codegen.memory import Accesses
from fusedsl.backends.cpu.elementwise import apply
from fusedsl.backends.cpu.host import Host
from fusedsl.backends.cpu.passes.nontemporal import streamed_outputs
from fusedsl.backends.cpu.runtime.calls import NativeKernel
from fusedsl.backends.cpu.runtime.objects import frame_limit
from fusedsl.backends.cpu.scratch import ALIGNMENT, homes_of
from fusedsl.ir.monoids import fold_in_halves
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Kernel, Statement, Value
from fusedsl.kernel.tiles import vector_of

PARAMETERS = "ptr %buffers, ptr %scratch, i64 %id"  # of a program
_LEADING = "ptr %buffers, ptr %scratch, ptr %crew"  # the same for a driver


def emit(kernel: Kernel, name: str, cpu: Host, shared: Definitions | None = None) -> NativeKernel:
    """Translate `kernel`, alone or as one of several in a module.

    One of several adds to the `shared` definitions, and its function is called `@{name}.program`.
    """
    emitter = _Emitter(Code(cpu.features, definitions={} if shared is None else shared), cpu)
    prefix, launches = "" if shared is None else f"{name}.", emitter.launches
    for number, phase in enumerate(nodes.phases_of(kernel)):
        native = emit(phase, f"{prefix}phase{number}", cpu, emitter.code.definitions)
        launches.phases[phase], emitter.code.definitions[native.name] = native, native.ir
    streamed = tuple(sorted(map(kernel.outputs.index, streamed_outputs(kernel))))
    text = emitter.functions(kernel, prefix, frame_limit(cpu))
    if shared is None:
        text = "\n".join([*emitter.code.definitions.values(), text])
    scratch_bytes = emitter.scratch_bytes + launches.scratch_bytes
    return NativeKernel(name, text, kernel.programs, scratch_bytes, streamed, launches.crew)


def _without_crew(prefix: str) -> str:
    """Write the one program of a driver, in which one thread runs all the phases."""
    call = f"call void @{prefix}lead(ptr %buffers, ptr %scratch, ptr null)"
    return f"define internal void @{prefix}program({PARAMETERS}) {{\n{call}\nret void\n}}\n"


class _Emitter:
    def __init__(self, code: Code, cpu: Host) -> None:
        self.code = code
        self.vectors: dict[Value, dict[Chunk, Vec]] = {}
        self.indices = indices.Indices(self.code, self._value_in)
        self.accesses = Accesses(self.indices)
        self.launches = Launches(self.indices, self.accesses.pointers, cpu.cores)
        self.scratch_bytes = 0
        self.label = "entry"  # of the current basic block
        self.exits: list[str] = []  # the labels after the loops that are open

    def functions(self, kernel: Kernel, prefix: str, attributes: str) -> str:
        buffers = [*kernel.inputs, *kernel.outputs]
        self.accesses.pointers.update({buffer: f"%b{n}" for n, buffer in enumerate(buffers)})
        for source, result in kernel.aliases.items():  # one pointer, or `noalias` would be false
            self.accesses.pointers[source] = self.accesses.pointers[result]
        self._allocate(kernel)
        rest = "%id"
        for variable in reversed(kernel.grid):
            operands = f"i64 {rest}, {variable.extent}"
            self.indices.variables[variable] = self.code.assign(f"urem {operands}")
            rest = self.code.assign(f"udiv {operands}")
        self._block(kernel.body)
        # Only a parameter can promise that it overlaps no other, so the buffers are parameters.
        pointers = "".join(f"ptr noalias %b{number}, " for number in range(len(buffers)))
        last = "ptr %crew" if (is_driver := bool(self.launches.phases)) else "i64 %id"
        signature = f"{pointers}ptr noalias align {ALIGNMENT} %scratch, {last}"
        unpack = [
            f"%at{n} = getelementptr ptr, ptr %buffers, i64 {n}\n%b{n} = load ptr, ptr %at{n}"
            for n in range(len(buffers))
        ]
        body = "\n".join(["entry:", *self.code.lines, "ret void"])
        program = "\n".join([*unpack, f"call void @{prefix}body({signature})", "ret void"])
        head = f"lead({_LEADING})" if is_driver else f"program({PARAMETERS})"
        return (
            f"define internal void @{prefix}body({signature}) alwaysinline {{\n{body}\n}}\n"
            f"define internal void @{prefix}{head} {attributes} {{\n{program}\n}}\n"
            + (_without_crew(prefix) if is_driver else "")
        )

    def _value_in(self, value: Value, chunk: Chunk) -> Vec:
        own = chunk.of(value.tile)
        return indices.spread(self.vectors[value][own], own, chunk)

    def _block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case nodes.Load():
                    self.vectors[statement] = self.accesses.load(statement)
                case Value(tile=tile):
                    chunks = chunks_of(tile)
                    self.vectors[statement] = {c: self._value(statement, c) for c in chunks}
                case nodes.Store():
                    self.accesses.store(statement)
                case nodes.Prefetch(tile=tile):
                    for chunk in chunks_of(tile):
                        self.accesses.prefetch(statement, chunk)
                case nodes.ForLoop():
                    self._loop(statement)
                case nodes.IfInRange():
                    self._if_in_range(statement)
                case nodes.ExitUnless():
                    self._exit_unless(statement)
                case nodes.Launch():
                    rest = f"getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}"
                    self.launches.emit(statement, self.code.assign(rest))
                case nodes.Allocate():
                    pass  # every buffer got its home before the first statement
                case _:
                    raise NotImplementedError(type(statement))

    def _allocate(self, kernel: Kernel) -> None:
        pointers, assign = self.accesses.pointers, self.code.assign
        homes = homes_of(kernel)
        for buffer in homes.stack:
            pointers[buffer] = assign(f"alloca [{buffer.nbytes} x i8], align {ALIGNMENT}")
        for buffer, place in homes.scratch.items():
            pointers[buffer] = assign(f"getelementptr i8, ptr %scratch, i64 {place.start}")
            self.scratch_bytes = max(self.scratch_bytes, place.stop)
        for launch in nodes.launches_of(kernel):
            self.launches.reserve(launch)

    def _start(self, label: str) -> None:
        self.code.emit(f"{label}:")
        self.label = label

    def _loop(self, loop: nodes.ForLoop) -> None:
        code, stop = self.code, str(loop.variable.extent)
        for limit in loop.stops():
            stop = code.assign(f"call i64 @llvm.smin(i64 {stop}, i64 {self.indices.scalar(limit)})")
        start = "0"
        for least in map(self.indices.scalar, loop.starts()):
            start = code.assign(f"call i64 @llvm.smax(i64 {start}, i64 {least})")
        body, latch, done, counter = map(code.fresh, ("loop", "latch", "done", "i"))
        runs = code.assign(f"icmp sgt i64 {stop}, {start}")
        code.emit(f"br i1 {runs}, label %{body}, label %{done}")
        before = self.label
        self._start(body)
        code.emit(f"%{counter} = phi i64 [{start}, %{before}], [%{counter}.next, %{latch}]")
        self.indices.variables[loop.variable] = f"%{counter}"
        self.exits.append(done)
        self._block(loop.body)
        self.exits.pop()
        code.emit(f"br label %{latch}")
        self._start(latch)
        code.emit(f"%{counter}.next = add nuw nsw i64 %{counter}, 1")
        more = code.assign(f"icmp slt i64 %{counter}.next, {stop}")
        code.emit(f"br i1 {more}, label %{body}, label %{done}")
        self._start(done)

    def _exit_unless(self, statement: nodes.ExitUnless) -> None:
        test, rest = self._value_in(statement.test, Chunk()), self.code.fresh("rest")
        holds = self.code.assign(f"extractelement {test.typed}, i32 0")
        self.code.emit(f"br i1 {holds}, label %{rest}, label %{self.exits[-1]}")
        self._start(rest)

    def _if_in_range(self, case: nodes.IfInRange) -> None:
        value = self.indices.variables[case.variable] = self.indices.scalar(case.value)
        inside, done = map(self.code.fresh, ("case", "done"))
        holds = self.code.assign(f"icmp ult i64 {value}, {case.variable.extent}")
        self.code.emit(f"br i1 {holds}, label %{inside}, label %{done}")
        self._start(inside)
        self._block(case.body)
        self.code.emit(f"br label %{done}")
        self._start(done)

    def _value(self, value: Value, chunk: Chunk) -> Vec:
        match value:
            case nodes.Constant(literal=literal):
                return constant(self.code, literal.value, value.dtype, 1)
            case nodes.IndexValue(index=index):
                whole = self.indices.vector(index, chunk, indices.index_type(index))
                return apply("convert", [whole], value.dtype)
            case nodes.Mask(predicate=predicate):
                return self.indices.as_vector(self.indices.mask(predicate, chunk), chunk)
            case nodes.Compute(operation=operation, operands=operands):
                return apply(operation, [self._value_in(x, chunk) for x in operands], value.dtype)
            case nodes.MultiplyAdd(arguments=arguments):
                return multiply_add(*(self._value_in(x, chunk) for x in arguments))
            case nodes.TileReduce():
                return self._reduce(value, chunk)
        raise NotImplementedError(type(value))

    def _reduce(self, fold: nodes.TileReduce, chunk: Chunk) -> Vec:
        """Reduce pairwise, first over whole vectors and then over the halves of the last."""

        def combine(a: Vec, b: Vec) -> Vec:
            return apply(fold.operation, [a, b], fold.dtype)

        along = vector_of(fold.tile | fold.axes)
        chunks = (Chunk(chunk.at | c.at, along) for c in chunks_of(fold.axes))
        parts = [self._value_in(fold.operand, each) for each in chunks]
        total = fold_in_halves(combine, parts)
        points = Chunk(along=along).points()
        for variable in (v for v in along if v in fold.axes):
            half = variable.extent
            assert half.bit_count() == 1
            while half := half // 2:
                low = [lane for lane, point in enumerate(points) if point[variable] < half]
                high = [lane for lane, point in enumerate(points) if point[variable] >= half]
                total = combine(shuffle(total, low), shuffle(total, high))
                points = [points[lane] for lane in low]
        return total
