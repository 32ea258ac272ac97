"""A kernel as readable loops."""

from collections.abc import Iterator, Sequence

from fusedsl.ir.predicate import ALWAYS, Predicate
from fusedsl.kernel import copy_nodes, nodes
from fusedsl.kernel.nodes import Buffer, Kernel, Statement, Value


def format_kernel(kernel: Kernel) -> str:
    values = [s for s in nodes.walk(kernel.body) if isinstance(s, Value)]
    names = {
        v: str(v.literal) if isinstance(v, nodes.Constant) else f"v{i}"
        for i, v in enumerate(values)
    }
    inputs, outputs = (
        ", ".join(map(_declared, group)) for group in (kernel.inputs, kernel.outputs)
    )
    grid = ", ".join(f"{variable.name} < {variable.extent}" for variable in kernel.grid)
    return "\n".join(
        [f"kernel({inputs}) -> ({outputs}), grid({grid}):", *_lines(kernel.body, names)]
    )


def _declared(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}{list(buffer.shape)}"


def _lines(statements: Sequence[Statement], names: dict[Value, str]) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, nodes.Constant):
            continue
        text = _text(statement, names)
        if isinstance(statement, Value):
            shape = [v.extent for v in sorted(statement.tile, key=lambda v: -v.position)]
            text = f"{names[statement]}: {statement.dtype}{shape or ''} = {text}"
        yield f"  {text}"
        if isinstance(statement, nodes.Block):
            yield from (f"  {line}" for line in _lines(statement.body, names))


def _when(word: str, predicate: Predicate) -> str:
    return "" if predicate == ALWAYS else f" {word} {predicate}"


def _text(statement: Statement, names: dict[Value, str]) -> str:
    match statement:
        case nodes.IndexValue(index=index):
            return str(index)
        case nodes.Holds(predicate=predicate):
            return str(predicate)
        case nodes.Compute(operation=operation, operands=operands):
            return f"{operation}({', '.join(names[operand] for operand in operands)})"
        case nodes.Fold(operation=operation, operand=operand, axes=axes):
            return (
                f"fold {operation}({names[operand]}) over {', '.join(sorted(v.name for v in axes))}"
            )
        case copy_nodes.TensorProduct(left=left, right=right, total=total, axis=axis):
            return f"{names[total]} + contract({names[left]}, {names[right]}) over {axis.name}"
        case copy_nodes.SharedFactor(buffer=buffer, window=window):
            return f"factor {buffer.name}[{window.starts[0]}]"
        case copy_nodes.Rounded(operand=operand):
            return f"tf32({names[operand]})"
        case nodes.Contract(left=left, right=right, axis=axis):
            return f"contract({names[left]}, {names[right]}) over {axis.name}"
        case nodes.MultiplyAdd(arguments=arguments):
            return "{} * {} + {}".format(*(names[argument] for argument in arguments))
        case nodes.Load(buffer=buffer, offset=offset, predicate=predicate):
            return f"{buffer.name}[{offset}]{_when('if', predicate)}"
        case nodes.Store(buffer=buffer, offset=offset, predicate=predicate, value=value):
            how = " streaming" if statement.streaming else ""
            return f"{buffer.name}[{offset}] = {names[value]}{_when('if', predicate)}{how}"
        case nodes.Prefetch(buffer=buffer, offset=offset):
            return f"prefetch {buffer.name}[{offset}]"
        case nodes.Allocate(buffer=buffer):
            return f"{buffer.memory.value} {_declared(buffer)}"
        case nodes.ForLoop(variable=variable, limit=limit):
            return f"for {variable.name} < {variable.extent}{_when('while', limit)}:"
        case nodes.Case(variable=variable, value=value):
            return f"if ({variable.name} := {value}) in range({variable.extent}):"
    return _copy_text(statement)


def _copy_text(statement: Statement) -> str:
    match statement:
        case copy_nodes.Barrier(name=name, slots=slots, copies=copies):
            return f"barrier {name}[{slots}] of {copies}"
        case copy_nodes.CopyIn(window=window, shared=shared, slot=slot, barrier=barrier):
            when = _when("if", statement.predicate)
            return f"start {shared.name}[{slot}] = {window} on {barrier.name}{when}"
        case copy_nodes.CopyOut(window=window, shared=shared, slot=slot):
            how = " by a tensor map" * statement.forces_tensor_map
            return f"start {window} = {shared.name}[{slot}]{how}{_when('if', statement.predicate)}"
        case copy_nodes.RoundInPlace(window=window):
            return f"round {window.buffer.name}[{window.starts[0]}] to tf32"
        case copy_nodes.Wait(barrier=barrier, slot=slot):
            return f"wait {barrier.name}[{slot}]"
        case copy_nodes.Commit():
            return "commit"
        case copy_nodes.Drain():
            return "drain"
    raise NotImplementedError(type(statement))
