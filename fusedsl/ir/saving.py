"""A Fusion as JSON, and the tables that say what the file calls things.

Files outlive this code. A tag or a field may be added, with a new VERSION, but never renamed.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fusedsl import limits
from fusedsl.errors import FusionError
from fusedsl.ir import monoids, nodes, products, rescaling, views
from fusedsl.ir.base import Expr, Val
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.extent import Scalar
from fusedsl.ir.formulas import Call, Formula
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.nodes import Literal
from fusedsl.ir.tensor import TensorView

FORMAT, VERSION = "fusedsl.Fusion", 2

EXPRS: dict[str, type] = {
    "full": nodes.FullOp,
    "extent": nodes.ExtentOp,
    "iota": nodes.IotaOp,
    "elementwise": nodes.ElementwiseOp,
    "complex": nodes.ComplexOp,
    "part": nodes.PartOp,
    "view": nodes.ViewOp,
    "reduction": nodes.ReductionOp,
}
VIEWS: dict[str, type] = {
    "copy": views.Copy,
    "broadcast": views.Broadcast,
    "reshape": views.Reshape,
    "transpose": views.Transpose,
    "slice": views.Slice,
    "flip": views.Flip,
    "pad": views.Pad,
    "concatenate": views.Concatenate,
    "window": views.Window,
    "dynamic_slice": views.DynamicSlice,
    "update": views.Update,
    "gather": views.Gather,
}
MONOIDS: dict[str, type] = {
    "plain": monoids.Plain,
    "position": monoids.Position,
    "welford": monoids.Welford,
    "grouped": monoids.Grouped,
    "dot": products.Dot,
    "rescaled": rescaling.Rescaled,
    "unrolled": monoids.Unrolled,
}
FRAMES: dict[str, type] = {"frame": rescaling.Frame}
_TAGS = {kind: tag for table in (EXPRS, VIEWS, MONOIDS, FRAMES) for tag, kind in table.items()}


def to_json(fusion: Fusion) -> str:
    """All but `data` and source lines, with one statement to a line."""
    operations = len(fusion.container.of(Expr))
    limits.check_limit(operations, limits.FUSION_OPERATIONS, "operations in a saved Fusion")
    head = {"format": FORMAT, "version": VERSION, "name": fusion.name}
    head |= {"inputs": _plain(fusion.inputs), "outputs": _plain(fusion.outputs)}
    lists = {
        "statements": [entry for x in fusion.container if (entry := _statement(x))],
        "aliases": [{"output": out, "input": at} for out, at in sorted(fusion.aliases.items())],
        "assumptions": [[kind, *_plain(values)] for kind, values in fusion.assumptions],
        "schedule": _plain(fusion.schedule),
    }
    lines = [f'  "{key}": {json.dumps(value)}' for key, value in head.items()]
    for key, entries in lists.items():
        rows = ",".join(f"\n    {json.dumps(entry)}" for entry in entries)
        lines.append(f'  "{key}": [{rows}\n  ]' if rows else f'  "{key}": []')
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    limits.check_limit(len(text), limits.JSON_BYTES, "bytes from to_json")
    return text


def _statement(statement: Any) -> dict[str, Any] | None:
    """Results are saved with their definitions, and domains follow from the schedule."""
    match statement:
        case Scalar(formula=None, source=None):
            return {"kind": "size", "name": statement.name}
        case Scalar(formula=None):
            return _record("argument", name=statement.name, source=statement.source)
        case Scalar():
            return _record("formula", name=statement.name, formula=statement.formula)
        case TensorView(definition=None):
            return _record("input", name=statement, **statement.type._asdict())
        case Expr(outputs=outputs, inputs=inputs):
            return _record(
                _tag(statement), outputs=outputs, inputs=inputs, **statement.attributes()
            )
    return None


def _record(tag: str, /, **fields: Any) -> dict[str, Any]:
    return {"kind": tag} | {name: _plain(value) for name, value in fields.items()}


def _tag(value: Any) -> str:
    if type(value) not in _TAGS:
        what = getattr(value, "label", type(value).__name__)
        raise FusionError(f"to_json saves what fusedsl.ops and `scheduled` make, and not {what}")
    return _TAGS[type(value)]


def _plain(value: Any) -> Any:
    """Numbers that other JSON tools would round, or could not write, are saved as text."""
    match value:
        case TensorView(name=name) if not re.fullmatch(r"T\d{1,9}", name, re.ASCII):
            raise FusionError(
                f"to_json saves tensors under the names they were given, not {name!r}"
            )
        case Val():
            return value.name
        case int() | str() | None:
            return value
        case float() | complex():
            return {type(value).__name__: repr(value)}
        case tuple() | list():
            return [_plain(item) for item in value]
        case Call():
            parts = list(_in_postfix(value))
            check_formula_length(parts)
            return _plain(parts)
        case np.dtype():
            return value.name
        case Literal(dtype=dtype):
            sign = (
                "-" if dtype in FLOATS and np.isnan(value.value) and np.signbit(value.value) else ""
            )
            return {"dtype": dtype.name, "value": f"{sign}{value.value}"}
    return _record(_tag(value), **vars(value))


def _in_postfix(formula: Formula) -> Iterator[Any]:
    """List each operation's name after its operands, so that a deep formula needs no deep JSON."""
    if isinstance(formula, Call):
        for operand in formula.operands:
            yield from _in_postfix(operand)
    yield formula.operation if isinstance(formula, Call) else formula


def check_formula_length(parts: Sequence[Any]) -> None:
    """Refuse a formula in postfix order that is too long to evaluate by recursion."""
    operations = sum(isinstance(part, str) for part in parts)
    limits.check_limit(operations, limits.FORMULA_OPERATIONS, "operations in a saved formula")
