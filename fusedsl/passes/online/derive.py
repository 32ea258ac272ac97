"""Online softmax, step two: derives the rescaling with which a sum follows a moving pivot.

    exp(u)       ->   s' = exp(v) * s
    exp(u) * u   ->   s' = exp(v) * s,   t' = exp(v) * t + exp(v) * v * s     (entropy)

A term is a formula in `u`, the key measured from the pivot, and values that are the same for all
terms. It is written as the sum of `factor[t] * basis[t](u)`. If the pivot moves by `v`, then
`basis[t](u + v)` must be a sum of `repair[t][s](v) * basis[s](u)`: then sums can follow it too.
This is the only importer of sympy, which is slow to load.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy

from fusedsl.errors import Refusal
from fusedsl.ir.nodes import Literal
from fusedsl.ir.online import Call, Formula, Frame, Repair, call, number, variables_in


class Derivation(NamedTuple):
    frame: Frame
    factors: tuple[Formula, ...]
    basis: tuple[Formula, ...]
    repairs: tuple[Repair, ...]


@functools.lru_cache(maxsize=256)
def derive(term: Formula, relation: str, late: frozenset[int]) -> Derivation | Refusal:
    """Derive the basis and its repairs. Variable 0 is `u`, and `late` ones may be factors only."""
    symbols = _Symbols(relation)
    u, whole = symbols.u, symbols.to_sympy(term)
    if isinstance(whole, Refusal):
        return whole
    if relation == "div" and sympy.expand(whole - symbols.to_sympy(term, sign=-1)) != 0:
        return Refusal("its terms depend on signs, which the largest magnitude does not have")
    factors = _factors_by_function(whole, u)
    basis = sorted(factors, key=sympy.count_ops)
    if any(symbols.variable(k) in phi.free_symbols for k in late for phi in basis):
        return Refusal("the extremum does not factor out of its terms")
    if any(symbols.variable(k) not in whole.free_symbols for k in variables_in(term)):
        return Refusal("a value cancels from its terms, and its NaN or infinity would be lost")
    move = sympy.Dummy("v", **u.assumptions0)
    moved = [phi.subs(u, u * move if relation == "div" else u + move) for phi in basis]
    rows = [_factors_by_function(phi, u) for phi in moved]
    for phi, row in zip(moved, rows, strict=True):
        if sympy.expand(phi - sum(row.get(old, 0) * old for old in basis)) != 0:
            return Refusal("no correction turns its partial sums into those for a new extremum")
    repairs = [x for row in rows for x in row.values()]
    if (frame := _fading_frame(repairs, move, relation, symbols.constants)) is None:
        return Refusal("its terms do not fade with their distance from the extremum")
    # Of `f(u) * (u + c)`, the parts err no more than `c` does. Other differences could cancel.
    if basis[1:] not in ([], [basis[0] * u]):
        return Refusal("it would become a difference of sums, which could cancel")
    write = symbols.to_formula
    return Derivation(
        frame,
        tuple(write(sympy.powsimp(factors[phi], combine="exp")) for phi in basis),
        tuple(map(write, basis)),
        tuple(
            tuple((basis.index(old), write(x.subs(move, u))) for old, x in row.items())
            for row in rows
        ),
    )


def _factors_by_function(expression: Any, u: Any) -> dict[Any, Any]:
    """Return the functions of `u` that `expression` is a sum of, each with its factor."""
    factors: dict[Any, Any] = {}
    for term in sympy.Add.make_args(sympy.expand(expression)):
        factor, function = term.as_independent(u, as_Add=False)
        factors[function] = factors.get(function, 0) + factor
    return factors


def _fading_frame(repairs: list[Any], move: Any, relation: str, constants: Any) -> Frame | None:
    """Return the frame in which old sums vanish as the pivot moves on, so that none overflows.

    A value that only the running program knows, such as a temperature, is taken for a typical
    one. With another sign the repairs are still right, and overflow only where the terms would.
    """
    known = [repair.subs(constants) for repair in repairs]
    typical = [x.subs(dict.fromkeys(x.free_symbols - {move}, 2)) for x in known]
    far = sympy.Dummy(positive=True)
    ends = {"max": 1 / far} if relation == "div" else {"max": -far, "min": far}
    for extremum, end in ends.items():
        if all(sympy.limit(repair.subs(move, end), far, sympy.oo) == 0 for repair in typical):
            return Frame(extremum, relation)
    return None


class _Symbols:
    """Converts between formulas and sympy. Constants become symbols, so that none is rounded."""

    def __init__(self, relation: str) -> None:
        self.u = sympy.Symbol("u", **{"positive" if relation == "div" else "real": True})
        self.constants: dict[Any, Any] = {}
        self._formulas: dict[Any, Formula] = {self.u: 0}

    def variable(self, index: int) -> Any:
        symbol = sympy.Symbol(f"x{index}", real=True) if index else self.u
        self._formulas[symbol] = index
        return symbol

    def to_sympy(self, formula: Formula, sign: int = 1) -> Any:
        """Return `formula` as a sympy expression in `sign * u`, or a Refusal."""
        if isinstance(formula, int):
            return self.variable(formula) if formula else sign * self.u
        if isinstance(formula, Literal):
            return self._constant(formula.value)
        operands = [self.to_sympy(operand, sign) for operand in formula.operands]
        if refusals := [x for x in operands if isinstance(x, Refusal)]:
            return refusals[0]
        match formula:
            case Call("log", _):
                # What does not vary stays together, since only its product need be positive.
                factor, rest = sympy.expand(operands[0]).as_independent(self.u, as_Add=False)
                return sympy.log(factor, evaluate=factor == 1) + sympy.log(rest)
            case Call("pow", (_, Literal())):
                return operands[0] ** operands[1].subs(self.constants)
            case Call(operation, _) if operation in _TO_SYMPY:
                return _TO_SYMPY[operation](*operands)
        return Refusal(f"the extremum does not factor out of {formula.operation}")

    def _constant(self, value: float) -> Any:
        if not 0 < abs(value) < float("inf"):
            return Refusal(f"its terms have the constant {value}")
        symbol = sympy.Symbol(repr(abs(value)), positive=True)
        self.constants[symbol] = sympy.Rational(abs(value))
        self._formulas[symbol] = number(abs(value))
        return symbol if value > 0 else -symbol

    def to_formula(self, x: Any) -> Formula:
        write = self.to_formula
        if x.is_Symbol:
            return self._formulas[x]
        if x.is_number:
            return number(float(x))
        if x.is_Add:
            return _left_fold("add", [write(term) for term in x.args])
        if x.could_extract_minus_sign():
            return call("neg", write(-x))
        if x.is_Mul or (x.is_Pow and x.exp.is_number and x.exp < 0):
            factors = sympy.Mul.make_args(x)
            below = [f for f in factors if f.is_Pow and f.exp.is_number and f.exp < 0]
            above = [write(f) for f in factors if f not in below] or [number(1)]
            return _left_fold("div", [_left_fold("mul", above), *(write(1 / f) for f in below)])
        if not x.is_Pow:
            return call(_FROM_SYMPY[x.func], write(x.args[0]))
        if x.base == 2:
            return call("exp2", write(x.exp))
        if x.exp.is_Integer and x.exp <= _LONGEST_PRODUCT:
            return _left_fold("mul", [write(x.base)] * int(x.exp))
        if x.exp == sympy.S.Half:
            return call("sqrt", write(x.base))
        return call("pow", write(x.base), write(x.exp))


def _left_fold(operation: str, operands: list[Formula]) -> Formula:
    return functools.reduce(lambda a, b: call(operation, a, b), operands)


_LONGEST_PRODUCT = 8
_TO_SYMPY: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": operator.pow,
    "abs": sympy.Abs,
    "sqrt": sympy.sqrt,
    "exp": sympy.exp,
    "exp2": lambda x: 2**x,
}
_FROM_SYMPY = {sympy.exp: "exp", sympy.log: "log", sympy.Abs: "abs"}
