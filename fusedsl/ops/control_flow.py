"""Loops and branches, as in `jax.lax`. A Python function builds each body."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from fusedsl.errors import FusionError
from fusedsl.ir.control_flow import RegionOp, ScanOp, SwitchOp, WhileOp
from fusedsl.ir.dtypes import BOOL, COMPLEX, I32, INTEGERS, PART_OF, DType
from fusedsl.ir.extent import Extent, Scalar, combine, kind_of, may_equal, may_match
from fusedsl.ir.fusion import TensorType, active_fusion
from fusedsl.ir.tensor import TensorView, define
from fusedsl.ops.bodies import Draft, Tensors, drafting
from fusedsl.ops.checks import as_shape, as_tensor
from fusedsl.ops.creation import is_number
from fusedsl.ops.elementwise import convert, result_type
from fusedsl.ops.functions import clip
from fusedsl.ops.ranges import full
from fusedsl.ops.views import from_parts, parts

Function = Callable[..., Any]


def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Apply `carry, y = f(carry, x)` to each row of `xs`. Return the last carry, and all `y`.

    `unroll` has no effect, since the compiler chooses the form of a loop.
    """
    return _scan("scan", f, init, xs, length, reverse)


def _scan(name: str, f: Function, init: Any, xs: Any, length: Any, reverse: Any) -> tuple[Any, Any]:
    _check_callable(name, f)
    if not isinstance(reverse, bool | np.bool_):
        raise FusionError(f"{name}: reverse is True or False, not {reverse!r}")
    carries, (stacks, xs_tree) = _Carries(name, init), _flatten(name, xs)
    steps = _count_steps([as_tensor(x, name) for x in stacks], length)
    while not carries.are_settled:
        with drafting(name) as draft:
            carry = carries.parameters(draft)
            rows = [_parameter(draft, TensorType(x.shape[1:], x.dtype)) for x in stacks]
            carry, y = _as_pair(f(carry, xs_tree.unflatten(rows)))
            leaves, ys_tree = _flatten(name, y)
            ys = list(map(_as_tensor, leaves))
            closure = draft.cut({"body": [*carries.next(carry), *_reals(ys)]})
    fixed, first = closure.operands(), carries.first()
    operands = (*fixed, *first, *_reals(stacks))
    loop = ScanOp(operands, closure.subgraphs, len(fixed), len(first), steps, bool(reverse))
    results = _define(loop)
    return carries.last(results), ys_tree.unflatten(_rejoined(results[len(first) :], ys))


def _count_steps(stacks: Tensors, length: Any) -> Extent:
    """Return the length of a scan. Symbolic extents are compared with it at the call."""
    counts = [] if length is None else list(as_shape((length,)))
    for stack in stacks:
        if not stack.ndim:
            raise FusionError(f"scan: {stack.signature} has no axis to scan over")
        counts.append(stack.shape[0])
    if not counts:
        raise FusionError("scan needs a tensor to scan over, or a length")
    steps = next((count for count in counts if isinstance(count, int)), counts[0])
    if not all(may_equal(steps, count) for count in counts):
        raise FusionError(f"scan: the numbers of steps, {counts}, must be equal")
    return steps


def _as_pair(result: Any) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise FusionError(f"scan: the body must return a pair (carry, y), not {result!r}")
    return result


def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """Replace the carry by `body_fun(carry)` for as long as `cond_fun(carry)` holds."""
    return _while("while_loop", cond_fun, body_fun, init_val)


def _while(name: str, cond_fun: Function, body_fun: Function, init: Any) -> Any:
    _check_callable(name, cond_fun, body_fun)
    carries = _Carries(name, init)
    while not carries.are_settled:
        with drafting(name) as draft:
            leaves, tree = _flatten(name, carries.parameters(draft))
            # Each function gets containers of its own, which it may change.
            test = _lone_value(name, "the condition", cond_fun(tree.unflatten(leaves)), [BOOL])
            closure = draft.cut({"body": [test, *carries.next(body_fun(tree.unflatten(leaves)))]})
    fixed, first = closure.operands(), carries.first()
    loop = WhileOp((*fixed, *first), closure.subgraphs, len(fixed), len(first))
    return carries.last(_define(loop))


def fori_loop(
    lower: Any, upper: Any, body_fun: Function, init_val: Any, *, unroll: int | bool | None = None
) -> Any:
    """Replace the carry by `body_fun(i, carry)` for each `i` from `lower` to just below `upper`.

    It is a scan, which has a gradient, unless a bound is a tensor. `unroll` has no effect.
    """
    name, carries = "fori_loop", _Carries("fori_loop", init_val)
    _check_callable(name, body_fun)
    for bound in (lower, upper):
        _check_lone(name, "a bound", bound, INTEGERS)
    dtype = result_type(name, [lower, upper])

    def step(state: tuple[TensorView, Any]) -> tuple[TensorView, Any]:
        carries.check_structure(carry := body_fun(*state))
        return state[0] + 1, carry

    first = full((), lower, dtype), init_val
    if isinstance(lower, TensorView) or isinstance(upper, TensorView):
        stop = full((), upper, dtype)
        return _while(name, lambda state: state[0] < stop, step, first)[1]
    start, end = (x if isinstance(x, Scalar) else int(x) for x in (lower, upper))
    steps = combine("max", end - start, 0)
    return _scan(name, lambda state, _: (step(state), None), first, None, steps, False)[0][1]


def cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """Return `true_fun(*operands)` if `pred` is not zero, and else `false_fun(*operands)`."""
    index = convert(convert(_lone_value("cond", "the predicate", pred), BOOL), I32)
    return _branch("cond", index, {"if_false": false_fun, "if_true": true_fun}, operands)


def switch(index: Any, branches: Sequence[Function], *operands: Any) -> Any:
    """Return `branches[index](*operands)`. An index out of range is clamped."""
    if not isinstance(branches, Sequence) or not branches:
        raise FusionError(f"switch takes a list of one function or more, not {branches!r}")
    index = _lone_value("switch", "the index", index, INTEGERS)
    if not np.can_cast(index.dtype, I32):
        index = clip(index, 0, len(branches) - 1)
    named = {f"branch_{number}": branch for number, branch in enumerate(branches)}
    return _branch("switch", convert(index, I32), named, operands)


def _branch(name: str, index: TensorView, branches: dict[str, Function], operands: Any) -> Any:
    """Define a switch. Its operands need no parameters: the branches close over them."""
    _check_callable(name, *branches.values())
    leaves, tree = _flatten(name, operands)
    given = list(map(_as_tensor, leaves))
    with drafting(name) as draft:
        found = [_flatten(name, branch(*tree.unflatten(given))) for branch in branches.values()]
        results = _agreeing(name, found)
        closure = draft.cut(dict(zip(branches, map(_reals, results), strict=True)))
    made = _define(SwitchOp((index, *closure.operands()), closure.subgraphs))
    return found[0][1].unflatten(_rejoined(made, results[0]))


def _agreeing(name: str, found: Sequence[tuple[list[Any], Any]]) -> list[list[TensorView]]:
    """Return each branch's results as tensors. A number takes the type of the other branches'."""
    for _, tree in found:
        if tree != found[0][1]:
            raise FusionError(f"{name}: one branch returns {found[0][1]}, and another {tree}")
    dtypes = [result_type(name, same) for same in zip(*(x for x, _ in found), strict=True)]
    results = [list(map(_as_tensor, leaves, dtypes)) for leaves, _ in found]
    for first, *others in zip(*results, strict=True):
        for other in others:
            if not _may_have_type(other, first.type):
                types = f"{_spelled(first.type)}, and another {_spelled(other.type)}"
                raise FusionError(f"{name}: one branch returns {types}")
    return results


class _Carries:
    """What a loop carries. A number takes the type that the body gives back for it.

    The body is then built again, until the types are settled.
    """

    def __init__(self, operation: str, init: Any) -> None:
        self._operation, self.are_settled = operation, False
        self._leaves, self._tree = _flatten(operation, init)
        self._types = [_type_of(leaf) for leaf in self._leaves]
        self._open = {n for n, leaf in enumerate(self._leaves) if kind_of(leaf) is not None}

    def parameters(self, draft: Draft) -> Any:
        return self._tree.unflatten([_parameter(draft, type_) for type_ in self._types])

    def check_structure(self, carry: Any) -> None:
        if (tree := jax.tree.structure(carry)) != self._tree:
            raise FusionError(
                f"{self._operation}: the carry comes in as {self._tree} and goes out as {tree}"
            )

    def next(self, carry: Any) -> list[TensorView]:
        """Return the real tensors of what the body gave, and learn the types of numbers from it."""
        self.check_structure(carry)
        leaves, _ = _flatten(self._operation, carry)
        tensors = list(map(_as_tensor, leaves, (type_.dtype for type_ in self._types)))
        self.are_settled = not self._retype_numbers(tensors)
        for tensor, type_ in zip(tensors, self._types, strict=True):
            if self.are_settled and not _may_have_type(tensor, type_):
                raise FusionError(
                    f"{self._operation}: a carry comes in as {_spelled(type_)} and goes out as "
                    f"{_spelled(tensor.type)}: start it with that type, or convert it in the body"
                )
        return _reals(tensors)

    def _retype_numbers(self, tensors: Tensors) -> bool:
        """Let each number take a new type at most once. Tell whether any did."""
        promoted = {n: result_type("carry", [self._leaves[n], tensors[n]]) for n in self._open}
        changed = {n for n, dtype in promoted.items() if dtype != self._types[n].dtype}
        for n in changed:
            self._types[n] = TensorType((), promoted[n])
        self._open -= changed
        return bool(changed)

    def first(self) -> list[TensorView]:
        return _reals(map(_as_tensor, self._leaves, (type_.dtype for type_ in self._types)))

    def last(self, results: Tensors) -> Any:
        """Return the carry that the leading results of a loop make up."""
        return self._tree.unflatten(_rejoined(results, self._types))


def _check_callable(operation: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise FusionError(f"{operation} takes a function, not {function!r}")


def _flatten(operation: str, tree: Any) -> tuple[list[Any], Any]:
    """Return the leaves, each a number or a value of the active Fusion, and the structure."""
    leaves, structure = jax.tree.flatten(tree)
    for leaf in leaves:
        _check_value(operation, leaf)
    return leaves, structure


def _check_value(operation: str, value: Any) -> None:
    if isinstance(value, Scalar) or not is_number(value):
        checked = value if isinstance(value, Scalar) else as_tensor(value, operation)
        active_fusion().check_owns(checked, operation)


def _check_lone(operation: str, what: str, value: Any, dtypes: Sequence[DType] = ()) -> None:
    """Refuse all but one value with no axes, which must be of one of `dtypes` if any are given."""
    _check_value(operation, value)
    type_ = _type_of(value)
    if type_.shape or (dtypes and type_.dtype not in dtypes):
        kind = "a number" if not dtypes else "a bool" if BOOL in dtypes else "an integer"
        raise FusionError(f"{operation}: {what} must be {kind} with no axes, not {_spelled(type_)}")


def _lone_value(operation: str, what: str, value: Any, dtypes: Sequence[DType] = ()) -> TensorView:
    _check_lone(operation, what, value, dtypes)
    return _as_tensor(value)


def _type_of(leaf: Any) -> TensorType:
    return TensorType(getattr(leaf, "shape", ()), result_type("a value", [leaf]))


def _as_tensor(leaf: Any, dtype: DType | None = None) -> TensorView:
    """Return a tensor as it is, and a number as a tensor: of `dtype`, if it promotes to that."""
    if isinstance(leaf, TensorView):
        return leaf
    model = [] if dtype is None else [np.zeros((), dtype)]
    return full((), leaf, result_type("a value", [leaf, *model]))


def _may_have_type(tensor: TensorView, type_: TensorType) -> bool:
    return tensor.dtype == type_.dtype and may_match(tensor.shape, type_.shape)


def _spelled(type_: TensorType) -> str:
    return f"{type_.dtype}{list(type_.shape)}"


def _parameter(draft: Draft, type_: TensorType) -> TensorView:
    if type_.dtype not in COMPLEX:
        return draft.parameter(type_)
    part = TensorType(type_.shape, PART_OF[type_.dtype])
    return from_parts(draft.parameter(part), draft.parameter(part))


def _reals(tensors: Iterable[TensorView]) -> list[TensorView]:
    """Put its two parts in place of each complex tensor, since a region holds real ones only."""
    return [part for x in tensors for part in (parts(x) if x.dtype in COMPLEX else [x])]


def _rejoined(reals: Tensors, models: Iterable[TensorView | TensorType]) -> list[TensorView]:
    """Undo `_reals`, for tensors with the dtypes of `models`."""
    rest = iter(reals)
    return [
        from_parts(next(rest), next(rest)) if x.dtype in COMPLEX else next(rest) for x in models
    ]


def _define(region: RegionOp) -> Tensors:
    return define(region) if region.result_types() else ()
