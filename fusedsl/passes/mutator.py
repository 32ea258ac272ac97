"""A mutator is a visitor that changes a Fusion in place.

Statements never change: those that read a new value are rebuilt.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.control_flow import RegionOp, Subgraph
from fusedsl.ir.edit.attributes import read_by, substitute, vals_in, with_counterparts
from fusedsl.ir.edit.cloner import Copier
from fusedsl.ir.extent import Scalar, combine, formulas_behind, kind_of, may_match
from fusedsl.ir.fusion import Assumption, Expr, Fusion, FusionGuard, Val, exprs_behind, located_at
from fusedsl.ir.nodes import StrictVisitor, Visitor
from fusedsl.ir.tensor import TensorView, define, scalar_inputs
from fusedsl.ops.ranges import full

_SKIPPED: ContextVar[frozenset[Subgraph]] = ContextVar("fusedsl_skipped", default=frozenset())


@contextmanager
def skipping_bodies_of(fusion: Fusion) -> Iterator[None]:
    """Keep Mutators out of the bodies that `fusion` has now, since the caller has visited them."""
    regions = fusion.container.of(RegionOp)
    token = _SKIPPED.set(frozenset(body for region in regions for body in region.subgraphs))
    try:
        yield
    finally:
        _SKIPPED.reset(token)


class Mutator(Visitor):
    """A pass: call it on a Fusion.

    It visits the expressions that the outputs need, producers first, each with its operands already
    replaced. A handler returns what replaces the results, or None to keep them. The bodies of a
    loop or a branch are visited just before it.
    """

    original: Expr  # the expression being visited, as it was before its operands were replaced

    def register(self, old: Val, new: Any) -> None:
        """Let whatever reads `old` read `new` instead, bar what `new` is computed from."""
        _check_replacement(old, new)
        self._registered[old] = new

    def mutated(self, val: Any) -> Any:
        """Return what has replaced `val` in the present or the last call, or else `val`."""
        return self._mutation.current(val) if hasattr(self, "_mutation") else val

    def __call__(self, fusion: Fusion) -> Fusion:
        if not isinstance(fusion, Fusion):
            raise FusionError(f"{type(self).__name__} takes a Fusion, not {type(fusion).__name__}")
        mark = fusion.mark()
        self._mutation = _Mutation(fusion, self, self._registered)
        try:
            with FusionGuard(fusion):
                self._mutation.run()
        except BaseException:
            fusion.rollback(mark)
            del self._mutation
            raise
        finally:
            self._registered.clear()
        return fusion

    def _visit_body(self, body: Subgraph) -> Fusion:
        """Return a changed copy of a body, or the body itself if no handler changes anything."""
        if body in _SKIPPED.get():
            return body.fusion
        outer, copy = self._mutation, Copier(body.fusion).copy_all()
        self._mutation = inner = _Mutation(copy, self, {})
        vars(self)["_replacements"] = inner.pending
        try:
            with FusionGuard(copy):
                inner.run()
        finally:
            self._mutation, vars(self)["_replacements"] = outer, outer.pending
        return copy if inner.replaced or inner.rebuilt else body.fusion

    @property
    def _registered(self) -> dict[Any, Any]:
        """Return the pending replacements. A subclass need not call `super().__init__`."""
        return vars(self).setdefault("_replacements", {})


class StrictMutator(Mutator, StrictVisitor):
    """A Mutator that must have a handler for every expression that it meets."""

    def visit_RegionOp(self, expr: RegionOp) -> Any:
        """Keep a loop or a branch. The expressions in its bodies need handlers."""


def _check_replacement(old: Any, new: Any) -> None:
    if isinstance(old, TensorView) and isinstance(new, TensorView):
        if old.dtype != new.dtype or not may_match(old.shape, new.shape):
            raise FusionError(f"{new.signature} cannot replace {old.signature}: the types differ")
    elif not isinstance(old, Scalar) or kind_of(new) is not old.kind:
        raise FusionError(f"{_kind(new)} cannot replace {_kind(old)}: the kinds differ")
    for val in vals_in((old, new)):
        old.fusion.check_owns(val, "register")


def _kind(val: Any) -> str:
    kind = f"{val.kind.__name__} scalar" if isinstance(val, Scalar) else type(val).__name__
    return f"the {kind} {val!r}"


class _Mutation:
    def __init__(self, fusion: Fusion, visitor: Mutator, registered: dict[Any, Any]) -> None:
        self.fusion, self.visitor, self.pending = fusion, visitor, registered
        self.replaced: dict[Any, Any] = {}  # by registration
        self.rebuilt: dict[Any, Any] = {}  # on new operands, or by a handler
        self.visited: dict[Expr, Expr] = {}  # in order, each with its rebuilt form
        self.has_scalars = bool(fusion.container.counts[Scalar.prefix])
        self.arguments = scalar_inputs(fusion) if self.has_scalars else {}
        self.settled: set[Scalar] = set()  # formulas that have been rebuilt, or need not be

    def run(self) -> None:
        fusion, early = self.fusion, set(self.pending)
        for val in early:
            fusion.check_owns(val, "register")
        fusion.inputs = [self._retype_input(tensor) for tensor in fusion.inputs]
        self._visit(fusion.exprs())
        fusion.outputs = [self._replacement(tensor) for tensor in fusion.outputs]
        fusion.effects = [self.visited[expr] for expr in fusion.effects]
        if self.replaced or self.rebuilt:
            self._tidy()
        # What a handler replaces comes too late for the inputs' types, so each call checks it.
        for extent in dict.fromkeys(vals_in(tuple(x.shape for x in fusion.inputs))):
            if extent in self.replaced and extent not in early:
                fusion.assumptions.append(Assumption("equal", (extent, self.replaced[extent])))

    def current(self, val: Any) -> Any:
        return self.replaced.get(val, self.rebuilt.get(val, val))

    def _replacement(self, val: Any) -> Any:
        """Return what stands for `val` now, after applying a registration that is pending."""
        if isinstance(val, Scalar):
            for scalar in formulas_behind(val, self.settled):  # so that no recursion goes deep
                self._resolve(scalar)
                self.settled.add(scalar)
        else:
            self._resolve(val)
        return self.current(val)

    def _resolve(self, val: Any) -> None:
        if val in self.pending:
            new = self.pending.pop(val)
            if isinstance(new, TensorView) and new.definition is not None:
                self._visit(exprs_behind([new.definition]))
            self.replaced[val] = self.rebuilt.get(new, new)
        elif isinstance(val, Scalar) and val.formula and val not in self.replaced:
            formula = substitute(val.formula, self._replacement)
            if formula != val.formula:
                self.replaced[val] = combine(*formula)
        elif val in self.arguments and val not in self.replaced:
            self._follow_argument(val, self.arguments[val])

    def _follow_argument(self, source: TensorView, argument: Scalar) -> None:
        """Replace the input that holds `argument`, which operations read, if that is replaced."""
        if (new := self._replacement(argument)) is not argument:
            start = self.fusion.container.end
            self.replaced[source] = full((), new, source.dtype)
            self._skip_exprs_since(start)

    def _skip_exprs_since(self, start: int) -> None:
        """Keep what was built as a replacement from being visited, or replaced in its turn."""
        made = self.fusion.container.since(start)
        self.visited.update({new: new for new in made if isinstance(new, Expr)})

    def _retype_input(self, tensor: TensorView) -> TensorView:
        type_ = substitute(tensor.type, self._replacement)
        if type_ != tensor.type:
            self.rebuilt[tensor] = TensorView(self.fusion, type_)
        return self.rebuilt.get(tensor, tensor)

    def _visit(self, exprs: Iterable[Expr]) -> None:
        for old in exprs:
            if old in self.visited:
                continue
            read: Sequence[Val] = read_by(old) if self.has_scalars else old.inputs
            changes = [self._replacement(val) is not val for val in read]
            if old not in self.visited:  # a replacement may have been computed from it
                with located_at(old.location):
                    self._handle(old, self._rebuild(old, any(changes)))

    def _rebuild(self, old: Expr, reads_changes: bool) -> Expr:
        expr = with_counterparts(old, self._replacement) if reads_changes else old
        if isinstance(expr, RegionOp):
            bodies = list(map(self.visitor._visit_body, expr.subgraphs))
            if any(new is not body for new, body in zip(bodies, expr.bodies, strict=True)):
                expr = expr.with_bodies(bodies, expr.inputs)
        if expr is not old:
            define(expr)
        return expr

    def _handle(self, old: Expr, expr: Expr) -> None:
        self.visited[old], start = expr, self.fusion.container.end
        self.visitor.original = old
        answer = self.visitor.visit(expr)
        if not self.settled.isdisjoint(self.pending):
            self.settled.clear()
        results = expr.outputs if answer is None else _check_results(expr, answer)
        if expr is not old:  # the handler knows only the rebuilt results, and may register those
            results = [self.pending.pop(tensor, tensor) for tensor in results]
        self.visited[expr] = expr
        self._skip_exprs_since(start)
        pairs = zip(old.outputs, results, strict=True)
        self.rebuilt.update({before: after for before, after in pairs if after is not before})

    def _tidy(self) -> None:
        """Drop what is no longer needed, and put the rest in the order in which it was visited."""
        fusion, placed = self.fusion, set[TensorView]()
        if fusion.schedule:
            fusion.set_schedule([])
        needed = dict.fromkeys(fusion.exprs())
        for last in [*(expr for expr in self.visited.values() if expr in needed), *needed]:
            if last in needed:
                for expr in exprs_behind([last], placed):
                    for statement in (expr, *expr.outputs):
                        fusion.container.put_last(statement)
                    placed.update(expr.outputs)
                    del needed[expr]
        kept = placed | set(fusion.inputs)
        self._carry_assumptions(kept)
        for statement in list(fusion.container):
            if isinstance(statement, TensorView) and statement not in kept:
                fusion.container.remove(statement)
                if statement.definition in fusion:
                    fusion.container.remove(statement.definition)  # type: ignore[arg-type]

    def _carry_assumptions(self, kept: set[TensorView]) -> None:
        """Keep the assumptions about inputs and scalars, and drop those about rebuilt tensors."""

        def counterpart(val: Any) -> Any:
            if isinstance(val, Scalar):
                return self._replacement(val)
            return self.rebuilt.get(val, val) if val.definition is None else val

        moved = substitute(tuple(self.fusion.assumptions), counterpart)
        self.fusion.assumptions = [
            assumption
            for assumption in moved
            if all(x in kept for x in assumption.values if isinstance(x, TensorView))
        ]


def _check_results(expr: Expr, answer: Any) -> Sequence[TensorView]:
    results = answer if isinstance(answer, list | tuple) else [answer]
    if len(results) != len(expr.outputs):
        raise FusionError(f"{len(results)} values cannot replace the results of {expr}")
    for old, new in zip(expr.outputs, results, strict=True):
        _check_replacement(old, new)
    return results
