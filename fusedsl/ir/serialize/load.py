"""Reads a Fusion from JSON, as schema.py lays it out. Nothing in a file is trusted or run."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from jax import lax

from fusedsl.errors import FusionError
from fusedsl.ir import dtypes
from fusedsl.ir.control_flow import Subgraph
from fusedsl.ir.declarations import assume
from fusedsl.ir.edit.attributes import vals_in
from fusedsl.ir.extent import ARITHMETIC, Scalar, combine, kind_of, shared_constant
from fusedsl.ir.fusion import Assumption, Fusion, FusionGuard, TensorType, Val, is_free_name
from fusedsl.ir.nodes import Literal
from fusedsl.ir.online import Call, Formula
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.serialize import schema
from fusedsl.ir.serialize.save import check_body_depth, check_formula_length
from fusedsl.ir.serialize.schema import FORMAT, VERSION
from fusedsl.ir.tensor import TensorView, check_shape, define
from fusedsl.ir.verifier import fault_of, shape_faults, verify
from fusedsl.support import limits

_DTYPES = {dtype.name: dtype for dtype in (*dtypes.ALL, *dtypes.COMPLEX)}
_NAME = re.compile(r"([Tn])(\d{1,9})", re.ASCII)

Reader = Callable[[Any], Any]


def from_json(text: str | bytes) -> Fusion:
    """Return the Fusion that `to_json` saved as `text`, in this release or an earlier one."""
    document = parse_json(text)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FusionError(f'from_json: this is no saved Fusion: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise FusionError(
            f"from_json: the file has version {version}, and this fusedsl reads up to {VERSION}: "
            "upgrade fusedsl"
        )
    try:
        if type(version) is not int or version < 1:
            raise FusionError(f"{version!r:.60} is no version")
        return _Loader(_keys(document, [*schema.HEAD, *schema.SECTIONS])).load()
    except limits.LimitError as error:
        raise limits.LimitError(f"from_json: {error}") from None
    except FusionError as error:
        raise FusionError(f"from_json: the file is damaged: {error}") from None


@contextmanager
def _inside(place: str) -> Iterator[None]:
    try:
        yield
    except FusionError as error:
        raise type(error)(f"{place}: {error}") from None


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise FusionError(f"expected {kind.__name__}, found {value!r:.60}")
    return value


def _integer(value: Any, bits: int = 63) -> int:
    if _typed(value, int).bit_length() > bits:
        raise FusionError(f"{value!r:.60} is too large")
    return value


def _text(value: Any) -> str:
    return _typed(value, str)


def _each(read: Reader) -> Reader:
    return lambda values: tuple(read(value) for value in _typed(values, list))


def _by_axis(read: Reader) -> Reader:
    def read_all(values: Any) -> Any:
        limits.check_limit(len(_typed(values, list)), limits.RANK, "axes in a tensor")
        return tuple(map(read, values))

    return read_all


def _tuple_of(*readers: Reader) -> Reader:
    """Make a reader of a list that has one entry for each of `readers`."""

    def read_all(values: Any) -> Any:
        if len(_typed(values, list)) != len(readers):
            raise FusionError(f"expected {len(readers)} entries, found {values!r:.60}")
        return tuple(read(value) for read, value in zip(readers, values, strict=True))

    return read_all


def _keys(record: Any, expected: list[str]) -> dict[str, Any]:
    if odd := sorted(_typed(record, dict).keys() ^ expected):
        fault = "missing" if odd[0] in expected else "unknown"
        raise FusionError(f"the key {odd[0]!r:.60} is {fault}")
    return record


def _one_of(table: Mapping[str, Any], key: Any, what: str) -> Any:
    if not isinstance(key, str) or key not in table:
        raise FusionError(f"there is no {what} {key!r:.60}")
    return table[key]


def _dtype(name: Any) -> Any:
    return _one_of(_DTYPES, name, "dtype")


def _parsed(parse: Reader, text: Any) -> Any:
    try:
        return parse(_text(text))
    except (ValueError, KeyError, OverflowError):
        raise FusionError(f"{text!r:.60} is not a number of its type") from None


def _literal(record: Any) -> Literal:
    dtype = _dtype(_keys(record, ["dtype", "value"])["dtype"])
    parse: Reader = float if dtype in dtypes.FLOATS else lambda text: np.array(int(text), dtype)
    if dtype == dtypes.BOOL:
        parse = {"True": True, "False": False}.__getitem__
    return Literal.of(_parsed(parse, record["value"]), dtype)


def _term(saved: Any) -> Formula:
    """Read a formula of an online reduction: a variable, a number, or a list in postfix order."""
    parts = saved if isinstance(saved, list) else [saved]
    check_formula_length(parts)
    stack: list[Formula] = []
    for part in parts:
        if isinstance(part, str):
            arity = _one_of(OPERATIONS, part, "operation").arity
            if len(stack) < arity:
                raise FusionError(f"{part!r} lacks an operand in {saved!r:.60}")
            stack[-arity:] = [Call(part, tuple(stack[-arity:]))]
        else:
            stack.append(_literal(part) if isinstance(part, dict) else _integer(part))
    if len(stack) != 1:
        raise FusionError(f"{saved!r:.60} is not one formula")
    return stack[0]


def _gather_dimensions(saved: Any) -> lax.GatherDimensionNumbers:
    lists = _tuple_of(*(_by_axis(_integer) for _ in schema.GATHER_DIMENSIONS))(saved)
    return lax.GatherDimensionNumbers(**dict(zip(schema.GATHER_DIMENSIONS, lists, strict=True)))


def _step_argument(value: Any) -> Any:
    if isinstance(value, list):
        return _each(_step_argument)(value)
    return value if isinstance(value, str | bool) else _integer(value)


class _Loader:
    """Reads one Fusion: the file's, or a body of the one that `outer` reads."""

    def __init__(self, document: dict[str, Any], outer: "_Loader | None" = None) -> None:
        self.document, self.fusion = document, Fusion(document["name"])
        self.depth: int = outer.depth + 1 if outer else 0
        self.operations: Iterator[int] = outer.operations if outer else count(1)  # in the file
        check_body_depth(self.depth)
        self.vals: dict[str, Val] = {}
        self.readers: dict[str, Reader] = {  # by the types that the schema names
            "str": _text,
            "bool": partial(_typed, kind=bool),
            "int": _integer,
            "ints": _by_axis(_integer),
            "ints by axis": _by_axis(_by_axis(_integer)),
            "number": self._number,
            "extent": self._extent,
            "shape": _by_axis(self._extent),
            "literal": _literal,
            "dtype": _dtype,
            "dtypes": _each(_dtype),
            "tensors": _each(self._tensor),
            "view": partial(self._record, schema.VIEWS),
            "gather dimensions": _gather_dimensions,
            "monoid": (monoid := partial(self._record, schema.MONOIDS)),
            "monoids": _each(monoid),
            "monoid or null": lambda saved: None if saved is None else monoid(saved),
            "frame": partial(self._record, schema.FRAMES),
            "formulas": _each(_term),
            "repairs": _each(_each(_tuple_of(_integer, _term))),
            "bodies": _each(self._body),
        }

    def load(self) -> Fusion:
        fusion = self.fusion
        with FusionGuard(fusion):
            self._section("statements", self._statement)
        fusion.inputs = self._section("inputs", self._tensor)
        fusion.outputs = self._section("outputs", self._tensor)
        aliases = self._section("aliases", lambda entry: _keys(entry, ["output", "input"]))
        fusion.aliases = {_integer(entry["output"]): _integer(entry["input"]) for entry in aliases}
        if len(fusion.aliases) != len(aliases):
            raise FusionError("aliases: one output overwrites two inputs")
        self._section("assumptions", self._assumption)
        self._name_values()
        verify(fusion)
        steps = self._section("schedule", self._step)
        with _inside("schedule"):
            fusion.set_schedule(steps)
        return fusion

    def _body(self, saved: Any) -> Subgraph:
        empty: dict[str, Any] = {section: [] for section in schema.SECTIONS}
        return Subgraph(_Loader(empty | _keys(saved, list(schema.BODY)), self).load())

    def _section(self, key: str, read: Reader) -> list[Any]:
        with _inside(key):
            entries = _typed(self.document[key], list)
        results = []
        for number, entry in enumerate(entries):
            with _inside(f"{key}[{number}]"):
                results.append(read(entry))
        return results

    def _statement(self, entry: Any) -> None:
        kind = _typed(entry, dict).get("kind")
        if isinstance(kind, str) and kind in schema.DECLARATIONS:
            _keys(entry, ["kind", "name", *schema.DECLARATIONS[kind]])
            self._declare(entry["name"], self._declared_value(kind, entry))
        else:
            self._expr(entry)

    def _declared_value(self, kind: str, entry: dict[str, Any]) -> Val:
        if kind == "size":
            return Scalar(self.fusion)
        if kind == "formula":
            return self._formula(_typed(entry["formula"], list))
        if kind == "argument":
            source = self._tensor(entry["source"])
            if source.ndim or source.definition:
                raise FusionError(f"{source.signature} is not a scalar input")
            return Scalar(self.fusion, None, type(np.zeros((), source.dtype).item()), source)
        shape = self.readers["shape"](entry["shape"])
        for fault in shape_faults(shape):
            raise FusionError(fault)
        check_shape(shape)
        return TensorView(self.fusion, TensorType(shape, _dtype(entry["dtype"])))

    def _expr(self, entry: dict[str, Any]) -> None:
        names = _each(_text)(entry.get("outputs"))
        expr = self._record(schema.EXPRS, {key: x for key, x in entry.items() if key != "outputs"})
        if fault := fault_of(expr):
            raise FusionError(fault)
        limits.check_limit(
            next(self.operations), limits.FUSION_OPERATIONS, "operations in a fusion"
        )
        if not names:
            raise FusionError(f"{expr.label} needs a result")
        if len(define(expr)) != len(names):
            raise FusionError(f"{expr.label} has {len(expr.outputs)} results, not {len(names)}")
        for name, tensor in zip(names, expr.outputs, strict=True):
            self._declare(name, tensor)

    def _record(self, table: Mapping[str, schema.Record], saved: Any) -> Any:
        record = _one_of(table, _typed(saved, dict).get("kind"), "kind")
        _keys(saved, ["kind", *record.keys])
        values = {key: self.readers[type_](saved[key]) for key, type_ in record.keys.items()}
        return record.build(values)

    def _formula(self, formula: list[Any]) -> Scalar:
        match formula:
            case ["constant", int() as value]:
                return shared_constant(self.fusion, self._number(value))
            case [str() as symbol, left, right] if symbol in ARITHMETIC.keys() - {"constant"}:
                operands = self._number(left), self._number(right)
                if vals_in(operands):
                    return combine(symbol, *operands)
        raise FusionError(f"{formula!r:.60} is no formula on a scalar")

    def _declare(self, name: Any, val: Val) -> None:
        generated = _NAME.fullmatch(_text(name))
        is_keyword = isinstance(val, Scalar) and val.source is not None and is_free_name(name)
        if not (generated[1] == val.prefix if generated else is_keyword) or name in self.vals:
            raise FusionError(f"the name {name!r:.60} is taken, or is not one for its kind")
        self.vals[name] = val

    def _name_values(self) -> None:
        """Give the values their saved names, and keep later values from getting those."""
        counts = self.fusion.container.counts
        for name, val in self.vals.items():
            val.name = name
            if generated := _NAME.fullmatch(name):
                counts[val.prefix] = max(counts[val.prefix], int(generated[2]) + 1)
        named = set(self.vals.values())
        for scalar in self.fusion.container.of(Scalar):
            if scalar not in named:  # a result's extent, which this release computes differently
                scalar.name = self.fusion.container.next_name(Scalar.prefix)

    def _tensor(self, name: Any) -> TensorView:
        return _typed(_one_of(self.vals, name, "earlier value"), TensorView)

    def _number(self, value: Any) -> Any:
        match value:
            case str():
                return _typed(_one_of(self.vals, value, "earlier value"), Scalar)
            case {"float": text}:
                return _parsed(float, text)
            case {"complex": text}:
                return _parsed(complex, text)
        return value if isinstance(value, bool) else _integer(value, limits.SCALAR_BITS)

    def _extent(self, value: Any) -> Any:
        if kind_of(extent := self._number(value)) is not int:
            raise FusionError(f"{value!r:.60} is no extent")
        return extent

    def _assumption(self, entry: Any) -> None:
        kind, *given = _typed(entry, list) or [None]
        values = [
            _one_of(self.vals, x, "value") if isinstance(x, str) else self._number(x) for x in given
        ]
        assume(self.fusion, Assumption(_text(kind), tuple(values)))

    def _step(self, entry: Any) -> tuple[Any, ...]:
        step = _each(_step_argument)(entry)
        if len(step) < 2:
            raise FusionError("a step needs a name and a tensor")
        return _text(step[0]), _text(step[1]), *step[2:]


def parse_json(text: str | bytes) -> Any:
    """Parse JSON text, or its bytes in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    if not isinstance(text, str | bytes | bytearray):
        raise FusionError(f"from_json takes the text of a file, not {type(text).__name__}")
    limits.check_limit(len(text), limits.JSON_BYTES, "bytes for from_json")
    try:
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise FusionError(f"from_json: the text is not JSON, or is cut short: {error}") from None
    _check_depth(document)
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) != len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has a key twice: {key!r:.60}")
    return record


def _check_depth(document: Any) -> None:
    level = [document]
    for _ in range(limits.JSON_DEPTH):
        contents = (x.values() if type(x) is dict else x for x in level if type(x) in (list, dict))
        level = [x for items in contents for x in items if type(x) in (list, dict)]
    if level:
        raise _too_deep()


def _too_deep() -> limits.LimitError:
    return limits.LimitError(f"from_json: the text nests past the limit of {limits.JSON_DEPTH}")
