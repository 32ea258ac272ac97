"""Writes a Fusion as JSON, as schema.py lays it out."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from fusedsl.errors import FusionError
from fusedsl.ir.control_flow import RegionOp, Subgraph
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.extent import Scalar
from fusedsl.ir.fusion import Expr, Fusion, Val
from fusedsl.ir.nodes import Literal
from fusedsl.ir.online import Call, parts_of
from fusedsl.ir.serialize import schema
from fusedsl.ir.tensor import TensorView
from fusedsl.support import limits

_RECORDS = {
    record.cls: (tag, record)
    for table in (schema.EXPRS, schema.VIEWS, schema.MONOIDS, schema.FRAMES)
    for tag, record in table.items()
}
_LISTED = frozenset({"bodies", "statements"})


def to_json(fusion: Fusion) -> str:
    """Return the Fusion as JSON, one statement to a line, without `data` and source lines."""
    _check_size(fusion)
    document = {"format": schema.FORMAT, "version": schema.VERSION, **_contents(fusion)}
    lines = [f'  "{key}": {json.dumps(document[key])}' for key in schema.HEAD]
    lines += [f'  "{key}": {_rows(document[key], "  ")}' for key in schema.SECTIONS]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    limits.check_limit(len(text), limits.JSON_BYTES, "bytes from to_json")
    return text


def _check_size(fusion: Fusion) -> None:
    """Refuse what could not be loaded again. The operations of all bodies count together."""
    level, operations, depth = [fusion], 0, 0
    while level:
        check_body_depth(depth)
        exprs = [expr for each in level for expr in each.container.of(Expr)]
        operations, depth = operations + len(exprs), depth + 1
        limits.check_limit(operations, limits.FUSION_OPERATIONS, "operations in a saved Fusion")
        level = [body for expr in exprs if isinstance(expr, RegionOp) for body in expr.bodies]


def check_body_depth(depth: int) -> None:
    limits.check_limit(depth, limits.SAVED_BODY_DEPTH, "levels of loops and branches in a file")


def _contents(fusion: Fusion) -> dict[str, Any]:
    return {
        "name": fusion.name,
        "inputs": _plain(fusion.inputs),
        "outputs": _plain(fusion.outputs),
        "statements": [entry for x in fusion.container if (entry := _statement(x))],
        "aliases": [{"output": out, "input": at} for out, at in sorted(fusion.aliases.items())],
        "assumptions": [[kind, *_plain(values)] for kind, values in fusion.assumptions],
        "schedule": _plain(fusion.schedule),
    }


def _rows(entries: Sequence[Any], indent: str) -> str:
    """Write a list with an entry to a line, for a line that starts with `indent`."""
    inner = indent + "  "
    rows = ",".join(f"\n{inner}{_entry(entry, inner)}" for entry in entries)
    return f"[{rows}\n{indent}]" if rows else "[]"


def _entry(entry: Any, indent: str) -> str:
    """Write an entry on one line, but for the bodies of a region and the statements of a body."""
    if not isinstance(entry, dict) or _LISTED.isdisjoint(entry):
        return json.dumps(entry)
    texts = {key: _rows(x, indent) if key in _LISTED else json.dumps(x) for key, x in entry.items()}
    return "{" + ", ".join(f'"{key}": {text}' for key, text in texts.items()) + "}"


def _statement(statement: Any) -> dict[str, Any] | None:
    """Return the entry of a statement. Results and domains have none: they follow from others."""
    match statement:
        case Scalar(formula=None, source=None):
            return _declaration("size", statement)
        case Scalar(formula=None):
            return _declaration("argument", statement, statement.source)
        case Scalar():
            return _declaration("formula", statement, statement.formula)
        case TensorView(definition=None):
            return _declaration("input", statement, statement.shape, statement.dtype)
        case Expr():
            return _record(statement, outputs=statement.outputs)
    return None


def _declaration(tag: str, val: Val, *values: Any) -> dict[str, Any]:
    entry = dict(zip(schema.DECLARATIONS[tag], map(_plain, values), strict=True))
    return {"kind": tag, "name": _plain(val), **entry}


def _record(instance: Any, **first: Any) -> dict[str, Any]:
    if type(instance) not in _RECORDS:
        what = getattr(instance, "label", type(instance).__name__)
        raise FusionError(f"to_json saves what fusedsl.ops and `scheduled` make, and not {what}")
    tag, record = _RECORDS[type(instance)]
    values = first | record.values_of(instance)
    return {"kind": tag} | {key: _plain(value) for key, value in values.items()}


def _plain(value: Any) -> Any:
    """Return `value` as JSON data. Numbers that other tools could round become text."""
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
        case lax.GatherDimensionNumbers():
            return [_plain(getattr(value, name)) for name in schema.GATHER_DIMENSIONS]
        case tuple() | list():
            return [_plain(item) for item in value]
        case Call():
            # In postfix order, so that a deep formula needs no deep JSON.
            parts = [x.operation if isinstance(x, Call) else x for x in parts_of(value)]
            check_formula_length(parts)
            return _plain(parts)
        case Subgraph():
            contents = _contents(value.fusion)
            return {key: contents[key] for key in schema.BODY}
        case np.dtype():
            return value.name
        case Literal(dtype=dtype):
            is_negative_nan = dtype in FLOATS and np.isnan(value.value) and np.signbit(value.value)
            return {"dtype": dtype.name, "value": "-nan" if is_negative_nan else str(value.value)}
    return _record(value)


def check_formula_length(parts: Sequence[Any]) -> None:
    """Refuse a formula in postfix order that is too long to evaluate by recursion."""
    operations = sum(isinstance(part, str) for part in parts)
    limits.check_limit(operations, limits.FORMULA_OPERATIONS, "operations in a saved formula")
