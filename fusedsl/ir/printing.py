"""A Fusion as text, and as a graph for Graphviz."""

import re
from collections.abc import Iterator

from fusedsl.ir.domain import IterDomain
from fusedsl.ir.extent import Scalar
from fusedsl.ir.fusion import Expr, Fusion, Statement
from fusedsl.ir.tensor import scalar_inputs
from fusedsl.support.escaping import escape, printable

_GIVEN_OUT = re.compile(r"[Te]\d+", re.ASCII)


def to_text(fusion: Fusion, *, transforms: bool = False) -> str:
    """Print a Fusion. With `transforms`, each expression is followed by its axes and loops."""
    scalars = scalar_inputs(fusion)
    inputs = [
        f"{x.name} as {scalars[x]}: {scalars[x].kind.__name__}" if x in scalars else x.signature
        for x in fusion.inputs
    ]
    body = [f"{s} = {s.spelled_out()}" for s in fusion.container.of(Scalar) if s.is_abbreviated]
    body += [f"assume {assumption}" for assumption in fusion.assumptions]
    for expr in fusion.exprs():
        body.append(str(expr))
        if transforms:
            body += [f"    {line}" for line in _loops(expr)]
    outputs = [
        f"{x.name} over {fusion.inputs[fusion.aliases[at]]}" if at in fusion.aliases else x.name
        for at, x in enumerate(fusion.outputs)
    ]
    lines = [f"    {escape(line)}" for line in [*body, f"return {', '.join(outputs)}"]]
    return "\n".join([f"def {printable(fusion.name)}({escape(', '.join(inputs))}):", *lines])


def _loops(expr: Expr) -> Iterator[str]:
    domain = expr.output.domain
    yield f"axes {list(domain.logical)}"
    for transform in domain.transforms:
        axes = [f"{role}={x}" for role, x in vars(transform).items() if isinstance(x, IterDomain)]
        yield f"{transform.prefix}({', '.join(axes)})"
    if list(domain.logical) != domain.leaf or domain.transforms:
        yield f"loops {domain.leaf}"


def to_dot(fusion: Fusion) -> str:
    """Draw tensors as boxes, with double borders for outputs, and operations as ellipses."""
    exprs, outputs = fusion.exprs(), set(fusion.outputs)
    lines = [
        f"{_node(x)} [shape=box, peripheries={1 + (x in outputs)}, label={_quoted(x.signature)}]"
        for x in [*fusion.inputs, *(tensor for expr in exprs for tensor in expr.outputs)]
    ]
    for expr in exprs:
        lines.append(f"{_node(expr)} [label={_quoted(' '.join([expr.label, *expr.details()]))}]")
        lines += [f"{_node(operand)} -> {_node(expr)}" for operand in expr.inputs]
        lines += [f"{_node(expr)} -> {_node(result)}" for result in expr.outputs]
    for result, argument in fusion.aliases.items():
        new, old = fusion.outputs[result], fusion.inputs[argument]
        lines.append(f"{_node(new)} -> {_node(old)} [style=dashed]")
    return "\n".join([f"digraph {_quoted(fusion.name)} {{", *(f"    {x};" for x in lines), "}"])


def _node(statement: Statement) -> str:
    """Return a node's identifier. A name that the user chose appears only in the label."""
    is_plain = _GIVEN_OUT.fullmatch(statement.name)
    return statement.name if is_plain else f"s{statement.position}"


def _quoted(text: str) -> str:
    """Quote `text` for Graphviz, which reads backslashes and HTML's entities in a string."""
    escapes = {"\\": "\\\\", '"': '\\"', "&": "&amp;"}
    return f'"{printable(text).translate(str.maketrans(escapes))}"'
