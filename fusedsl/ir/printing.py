"""A Fusion as text, and as a graph for Graphviz."""

import re
from collections.abc import Iterator
from functools import partial

from fusedsl.ir.control_flow import RegionOp
from fusedsl.ir.domain import IterDomain
from fusedsl.ir.extent import Scalar
from fusedsl.ir.fusion import Expr, Fusion, Statement
from fusedsl.ir.tensor import scalar_inputs
from fusedsl.support.escaping import escape, printable

_GIVEN_OUT = re.compile(r"[Te]\d+", re.ASCII)


def to_text(fusion: Fusion, *, transforms: bool = False) -> str:
    """Print a Fusion. With `transforms`, each expression is followed by its axes and loops."""
    return "\n".join(_lines(fusion, transforms))


def _lines(fusion: Fusion, transforms: bool) -> list[str]:
    scalars = scalar_inputs(fusion)
    inputs = [
        f"{x.name} as {scalars[x]}: {scalars[x].kind.__name__}" if x in scalars else x.signature
        for x in fusion.inputs
    ]
    body = [f"{s} = {s.spelled_out()}" for s in fusion.container.of(Scalar) if s.is_abbreviated]
    body += [f"assume {assumption}" for assumption in fusion.assumptions]
    body = list(map(escape, body))
    for expr in fusion.exprs():
        below = list(map(escape, _loops(expr))) if transforms and expr.outputs else []
        below += [line for inner in _bodies(expr) for line in _lines(inner, transforms=False)]
        body += [escape(str(expr)), *_indented(below)]
    outputs = [
        f"{x.name} over {fusion.inputs[fusion.aliases[at]]}" if at in fusion.aliases else x.name
        for at, x in enumerate(fusion.outputs)
    ]
    body.append(escape(f"return {', '.join(outputs)}"))
    return [f"def {printable(fusion.name)}({escape(', '.join(inputs))}):", *_indented(body)]


def _bodies(expr: Expr) -> list[Fusion]:
    return expr.bodies if isinstance(expr, RegionOp) else []


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _loops(expr: Expr) -> Iterator[str]:
    domain = expr.output.domain
    yield f"axes {list(domain.logical)}"
    for transform in domain.transforms:
        axes = [f"{role}={x}" for role, x in vars(transform).items() if isinstance(x, IterDomain)]
        yield f"{transform.prefix}({', '.join(axes)})"
    if list(domain.logical) != domain.leaf or domain.transforms:
        yield f"loops {domain.leaf}"


def to_dot(fusion: Fusion) -> str:
    """Draw tensors as boxes, with double borders for outputs, and operations as ellipses.

    The body of a loop or a branch is a cluster, which a dotted line joins to its operation.
    """
    return "\n".join([f"digraph {_quoted(fusion.name)} {{", *_indented(_graph(fusion, "")), "}"])


def _graph(fusion: Fusion, scope: str) -> list[str]:
    """List the nodes and edges. `scope` keeps a body's identifiers apart from all others."""
    exprs, outputs, node = fusion.exprs(), set(fusion.outputs), partial(_node, scope)
    lines = [
        f"{node(x)} [shape=box, peripheries={1 + (x in outputs)}, label={_quoted(x.signature)}];"
        for x in [*fusion.inputs, *(tensor for expr in exprs for tensor in expr.outputs)]
    ]
    for expr in exprs:
        lines.append(f"{node(expr)} [label={_quoted(' '.join([expr.label, *expr.details()]))}];")
        lines += [f"{node(operand)} -> {node(expr)};" for operand in expr.inputs]
        lines += [f"{node(expr)} -> {node(result)};" for result in expr.outputs]
        for number, body in enumerate(_bodies(expr)):
            lines += _cluster(body, f"{node(expr)}_{number}_", node(expr))
    for result, argument in fusion.aliases.items():
        new, old = fusion.outputs[result], fusion.inputs[argument]
        lines.append(f"{node(new)} -> {node(old)} [style=dashed];")
    return lines


def _cluster(body: Fusion, scope: str, owner: str) -> list[str]:
    inside = [f"label={_quoted(body.name)};", *_graph(body, scope)]
    ties = [f"{_node(scope, x)} -> {owner} [style=dotted];" for x in dict.fromkeys(body.outputs)]
    return [f"subgraph cluster_{scope} {{", *_indented(inside), "}", *ties]


def _node(scope: str, statement: Statement) -> str:
    """Return a node's identifier. A name that the user chose appears only in the label."""
    is_plain = _GIVEN_OUT.fullmatch(statement.name)
    return scope + (statement.name if is_plain else f"s{statement.position}")


def _quoted(text: str) -> str:
    """Quote `text` for Graphviz, which reads backslashes and HTML's entities in a string."""
    escapes = {"\\": "\\\\", '"': '\\"', "&": "&amp;"}
    return f'"{printable(text).translate(str.maketrans(escapes))}"'
