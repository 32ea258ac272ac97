"""Checks that a kernel is well formed. `proofs.py` goes on to check that it is safe.

A value, a block's variable and an allocated buffer are in scope from their statement to the end of
the block that holds it. Tile variables need no binding, but only values and accesses may vary
along them.
"""

from collections.abc import Iterator, Sequence

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import BOOL, INTEGERS, DType
from fusedsl.ir.index import ALWAYS, Predicate, Var
from fusedsl.ir.operations import OPERATIONS
from fusedsl.kernel import nodes
from fusedsl.kernel.accesses import Context, accesses_by
from fusedsl.kernel.nodes import Buffer, Kernel, Statement, TileVar, Value, tile_of

Scope = set[Value | Var | Buffer]


def verify(kernel: Kernel) -> None:
    """Raise `FusionError` at the first statement that breaks a rule."""
    if kernel.programs > 1 and nodes.launches_of(kernel):
        raise FusionError("a kernel with a Launch has several programs")
    _verify_block(kernel.body, {*kernel.inputs, *kernel.outputs, *kernel.grid})


def _verify_block(statements: Sequence[Statement], scope: Scope, is_loop: bool = False) -> None:
    for statement in statements:
        for fault in [*_scope_faults(statement, scope), *_type_faults(statement)]:
            raise FusionError(f"a {type(statement).__name__} {fault}")
        match statement:
            case Value():
                scope.add(statement)
            case nodes.Allocate(buffer=buffer):
                scope.add(buffer)
            case nodes.Block(variable=variable, body=body):
                _verify_block(body, scope | {variable}, isinstance(statement, nodes.ForLoop))
            case nodes.ExitUnless() if not is_loop:
                raise FusionError("an ExitUnless is not directly in a loop")


def _scope_faults(statement: Statement, scope: Scope) -> Iterator[str]:
    if not scope.issuperset(statement.uses()):
        yield "uses a value that is not defined before it, in its block or one around that"
    own = statement.variable if isinstance(statement, nodes.ForLoop) else None  # in its limit
    for leaf in {leaf for index in statement.indices for leaf in index.leaves} - scope - {own}:
        if isinstance(leaf, Var) and not isinstance(leaf, TileVar):
            yield f"uses the variable {leaf.name}, which no block around it binds"
    if isinstance(statement, nodes.Block) and statement.variable in scope:
        yield f"binds the variable {statement.variable.name} again"
    for access in accesses_by(statement, Context()):
        if access.buffer not in scope:
            yield f"uses the buffer {access.buffer.name}, which is not declared"
        if access.is_store and access.buffer.is_read_only:
            yield f"writes the read-only buffer {access.buffer.name}"


def _type_faults(statement: Statement) -> Iterator[str]:
    if len({variable.position for variable in statement.tile}) < len(statement.tile):
        yield "has two tile variables at one position"
    if any(leaf.source.dtype not in INTEGERS for leaf in nodes.dynamic_in(statement.indices)):
        yield "has an index that comes from no integer"
    match statement:
        case nodes.Constant(literal=source) | nodes.Load(buffer=source):
            yield from _mismatch(statement.dtype, source.dtype)
        case nodes.Mask():
            yield from _mismatch(statement.dtype, BOOL)
        case nodes.Compute():
            yield from _compute_faults(statement)
        case nodes.TileReduce() | nodes.MultiplyAdd():
            yield from _mismatch(statement.dtype, *(x.dtype for x in statement.arguments))
        case nodes.Contract(left=left, right=right):
            yield from _mismatch(left.dtype, right.dtype)
            if len(statement.tile) != 2:
                yield "has a result that is no matrix"
        case nodes.Store(buffer=buffer, value=value):
            yield from _mismatch(value.dtype, buffer.dtype)
            if not value.tile <= tile_of(statement.indices):
                yield f"writes several lanes of its value to one element of {buffer.name}"
        case nodes.ExitUnless(test=test) if test.dtype != BOOL:
            yield from _mismatch(test.dtype, BOOL)
        case nodes.ForLoop() | nodes.IfInRange() | nodes.ExitUnless():
            if statement.tile:
                yield "has a condition that differs from lane to lane"
        case nodes.Launch():
            for own, place in statement.place_of.items():
                yield from _place_faults(place, own.dtype)
        case nodes.IndexValue() | nodes.Prefetch() | nodes.Allocate() | nodes.Extension():
            pass
        case _:
            yield "is no statement of the kernel IR"


def _place_faults(place: nodes.Place, dtype: DType) -> Iterator[str]:
    if isinstance(place, nodes.Span):
        yield from _mismatch(place.buffer.dtype, dtype)
        return
    if Predicate.within(place.which, len(place.options)) != ALWAYS:
        yield f"chooses among {len(place.options)} places by {place.which}, which may be none"
    for option in place.options:
        yield from _place_faults(option, dtype)


def _compute_faults(compute: nodes.Compute) -> Iterator[str]:
    row, types = OPERATIONS.get(compute.operation), [x.dtype for x in compute.operands]
    if row is None or len(types) != row.arity:
        yield f"applies {compute.operation} to {len(types)} operands, which is no operation"
        return
    if compute.operation == "select":
        yield from _mismatch(types.pop(0), BOOL)
    yield from _mismatch(*types)
    if types[0] not in row.accepts:
        yield f"applies {compute.operation} to {types[0]}, which that does not take"
    if row.result != "given":
        yield from _mismatch(compute.dtype, BOOL if row.result == "bool" else types[0])


def _mismatch(first: DType, *others: DType) -> Iterator[str]:
    return (f"has {first} where {other} is needed" for other in others if other != first)
