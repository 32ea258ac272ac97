"""Prints a kernel as readable loops."""

from collections.abc import Iterator, Sequence
from typing import Any

from fusedsl.ir.index import ALWAYS, Index, Predicate, Var
from fusedsl.kernel import nodes
from fusedsl.kernel.nodes import Buffer, Kernel, Statement, Value
from fusedsl.kernel.tiles import shape_of


def format_kernel(kernel: Kernel, name: str = "kernel") -> str:
    """Print a kernel, and after a driver each of its phases."""
    stem = "phase" if name == "kernel" else f"{name}_"
    phases = {phase: f"{stem}{n}" for n, phase in enumerate(nodes.phases_of(kernel))}
    values = [s for s in nodes.walk(kernel.body) if isinstance(s, Value)]
    names = {
        v: str(v.literal) if isinstance(v, nodes.Constant) else f"v{i}"
        for i, v in enumerate(values)
    }
    inputs = ", ".join(map(_declaration, kernel.inputs))
    outputs = ", ".join(map(_declaration, kernel.outputs))
    grid = ", ".join(f"{variable.name} < {variable.extent}" for variable in kernel.grid)
    header = f"{name}({inputs}) -> ({outputs}), grid({grid}):"
    own = "\n".join([header, *_lines(kernel.body, names | phases)])
    return "\n\n".join([own, *(format_kernel(*pair) for pair in phases.items())])


def _declaration(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.type_name}"


def _lines(statements: Sequence[Statement], names: dict[Any, str]) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, nodes.Constant):
            continue
        text = _text(statement, names)
        if isinstance(statement, Value):
            shape = list(shape_of(statement.tile))
            text = f"{names[statement]}: {statement.dtype}{shape or ''} = {text}"
        yield f"  {text}"
        if isinstance(statement, nodes.Block):
            yield from (f"  {line}" for line in _lines(statement.body, names))


def format_condition(word: str, predicate: Predicate) -> str:
    return "" if predicate == ALWAYS else f" {word} {predicate}"


def _place(place: nodes.Place) -> str:
    if isinstance(place, nodes.Choice):
        which, count = place.which, len(place.options)
        turns = (f"{x.name} % {count}" for x in which.leaves if which == Index.of(x) % count)
        return f"({', '.join(map(_place, place.options))})[{next(turns, which)}]"
    return place.buffer.name + (f"[{place.offset}:]" if place.offset != Index() else "")


def _text(statement: Statement, names: dict[Any, str]) -> str:
    match statement:
        case nodes.Extension():
            return statement.format(names)
        case nodes.IndexValue(index=index):
            return str(index)
        case nodes.Mask(predicate=predicate):
            return str(predicate)
        case nodes.Compute(operation=operation, operands=operands):
            return f"{operation}({', '.join(names[operand] for operand in operands)})"
        case nodes.TileReduce(operation=operation, operand=operand, axes=axes):
            over = ", ".join(sorted(variable.name for variable in axes))
            return f"fold {operation}({names[operand]}) over {over}"
        case nodes.Contract(left=left, right=right, axis=axis):
            return f"contract({names[left]}, {names[right]}) over {axis.name}"
        case nodes.MultiplyAdd(arguments=arguments):
            return "{} * {} + {}".format(*(names[argument] for argument in arguments))
        case nodes.Load(buffer=buffer, offset=offset, predicate=predicate):
            return f"{buffer.name}[{offset}]{format_condition('if', predicate)}"
        case nodes.Store(buffer=buffer, offset=offset, predicate=predicate, value=value):
            when = format_condition("if", predicate)
            how = " streaming" if statement.streaming else ""
            return f"{buffer.name}[{offset}] = {names[value]}{when}{how}"
        case nodes.Prefetch(buffer=buffer, offset=offset):
            return f"prefetch {buffer.name}[{offset}]"
        case nodes.Launch(kernel=kernel, places=places):
            texts, count = list(map(_place, places)), len(kernel.inputs)
            return f"{', '.join(texts[count:])} = {names[kernel]}({', '.join(texts[:count])})"
        case nodes.Allocate(buffer=buffer):
            return f"{buffer.memory.value} {_declaration(buffer)}"
        case nodes.ForLoop(variable=Var(extent=nodes.UNBOUNDED)):
            return "repeat:"
        case nodes.ForLoop(variable=variable, limit=limit):
            return f"for {variable.name} < {variable.extent}{format_condition('while', limit)}:"
        case nodes.ExitUnless(test=test):
            return f"exit unless {names[test]}"
        case nodes.IfInRange(variable=variable, value=value):
            return f"if ({variable.name} := {value}) in range({variable.extent}):"
    raise NotImplementedError(type(statement))
