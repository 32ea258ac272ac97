"""Choosing new residuals between two loops or branches, as for a gradient inside a fusion.

JAX has differentiated those before any fusion saw them, and has saved every value that the backward
pass reads. Here the two bodies are joined and split again by the min-cut, to rematerialize more:

    es, hs = scan(lambda h, x: exp(x) * h, saving exp(x) and h)
    scan(lambda g, e, h: g * e * h, over es and hs)
    ->
    hs = scan(lambda h, x: exp(x) * h, saving h)
    scan(lambda g, x, h: g * exp(x) * h, over xs and hs)
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax._src import ad_util, core
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Var
from jax.extend.source_info_util import new_source_info

from fusedsl_primitives.builtin import builtin_name
from fusedsl_primitives.inlining import Inliner
from fusedsl_primitives.jaxprs import (
    Atom,
    assemble,
    bytes_of,
    close,
    drop_dead_code,
    substitute,
    variables,
)
from fusedsl_primitives.primitive import Compiler, without_fusion
from fusedsl_primitives.settings import plain_settings
from fusedsl_primitives.sinking import sink_masks
from fusedsl_primitives.splitting import SplitJaxpr, split_in_order
from fusedsl_primitives.tracing import trace
from fusedsl_primitives.unrolling import carries_of, scan_like

Pair = tuple[JaxprEqn, JaxprEqn]

_CONSTANT, _CARRY, _SLICED = range(3)  # the kinds of a scan's operands, in their order


class _Links(NamedTuple):
    """What passes from one body to a later one. Positions count inputs, then outputs."""

    sources: Mapping[int, int]  # for some inputs of the later body, the same value in the earlier
    kept: Sequence[int]  # the outputs of the earlier one that something else needs


def save_less(jaxpr: Jaxpr, compiler: Compiler, improve: Callable[[Jaxpr], Jaxpr]) -> Jaxpr:
    """Rewrite a flat jaxpr. `improve` rewrites each two bodies while they are joined."""
    eqns = _Resaver(compiler, improve).rewrite(jaxpr)
    if all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True)):
        return jaxpr
    return drop_dead_code(assemble(jaxpr.invars, eqns, jaxpr.outvars, jaxpr.debug_info))[0]


@dataclass(frozen=True)
class _Resaver:
    compiler: Compiler
    improve: Callable[[Jaxpr], Jaxpr]

    def rewrite(self, jaxpr: Jaxpr) -> list[JaxprEqn]:
        """Return the equations, each at its old position."""
        eqns = sink_masks(jaxpr, self.compiler)
        positions = [n for n, eqn in enumerate(eqns) if _is_candidate(eqn)]
        for late in positions:
            for early in (n for n in reversed(positions) if n < late):
                if not _are_paired(eqns[early], eqns[late]):
                    continue
                others = (x for n, eqn in enumerate(eqns) if n != late for x in eqn.invars)
                needed = set(variables([*others, *jaxpr.outvars]))
                resave = (
                    self._resave_scans
                    if eqns[late].primitive.name == "scan"
                    else self._resave_branches
                )
                if (pair := resave(eqns[early], eqns[late], needed)) is not None:
                    eqns[early], eqns[late] = pair
        return eqns

    def _resave_scans(self, first: JaxprEqn, second: JaxprEqn, needed: set[Var]) -> Pair | None:
        carried, later = carries_of(first), carries_of(second)
        ends = [*first.invars, *first.outvars]
        count = len(first.invars)
        changing = range(count, count + len(carried))  # the final carries, among `ends`
        fixed = {id(x): n for n, x in enumerate(ends[: carried.start])}
        sliced = {id(x): n for n, x in enumerate(ends) if n >= carried.stop and n not in changing}
        sources = {
            n: table[id(x)]
            for n, x in enumerate(second.invars)
            if n not in later and id(x) in (table := fixed if n < later.start else sliced)
        }
        kept = [n for n, x in enumerate(first.outvars) if n < len(carried) or x in needed]
        halves = self._join_and_split(
            first.params["jaxpr"], second.params["jaxpr"], _Links(sources, kept)
        )

        # By the positions of `halves`: what the second scan can get from outside the first.
        outside = [*first.invars, *(first.outvars[n] for n in kept)]
        inside = [*halves.early.invars, *halves.early.outvars]
        stacked = {
            n: Var(core.unmapped_leading_aval(first.params["length"], inside[n].aval))
            for n in halves.saved_positions
            if n in carried or n in changing or n >= len(outside)
        }
        results = [*(first.outvars[n] for n in kept), *stacked.values()]
        if _total_bytes(results) >= _total_bytes(first.outvars):
            return None
        outputs = [*inside[count : len(outside)], *(inside[n] for n in stacked)]
        early = _with_ends(halves.early, halves.early.invars, outputs)

        # Each input of the late half, with its operand: a constant, a carry or a sliced array.
        own = [n for n in range(len(second.invars)) if n not in sources]
        kinds = [_CONSTANT if n < carried.start else _SLICED for n in halves.saved_positions]
        kinds += [_CARRY if n in later else _CONSTANT if n < later.start else _SLICED for n in own]
        operands = [stacked[n] if n in stacked else outside[n] for n in halves.saved_positions]
        operands += [second.invars[n] for n in own]
        order = sorted(range(len(kinds)), key=kinds.__getitem__)
        late = _with_ends(halves.late, [halves.late.invars[n] for n in order], halves.late.outvars)
        carries = range(kinds.count(_CONSTANT), kinds.count(_CONSTANT) + len(later))
        return (
            scan_like(first, early, first.invars, carried, results),
            scan_like(second, late, [operands[n] for n in order], carries, second.outvars),
        )

    def _resave_branches(self, first: JaxprEqn, second: JaxprEqn, needed: set[Var]) -> Pair | None:
        ends = {id(x): n for n, x in enumerate([*first.invars[1:], *first.outvars])}
        given = second.invars[1:]
        sources = {n: ends[id(x)] for n, x in enumerate(given) if id(x) in ends}
        links = _Links(sources, [n for n, x in enumerate(first.outvars) if x in needed])
        bodies = zip(first.params["branches"], second.params["branches"], strict=True)
        splits = [self._join_and_split(early, late, links) for early, late in bodies]

        outside = [*first.invars[1:], *(first.outvars[n] for n in links.kept)]
        slots: dict[Any, list[Var]] = defaultdict(list)  # by type, since only one branch runs
        saved = [_assign_slots(halves, outside, slots) for halves in splits]
        extra = [var for alike in slots.values() for var in alike]
        results = [*(first.outvars[n] for n in links.kept), *extra]
        if _total_bytes(results) >= _total_bytes(first.outvars):
            return None
        passed = list(dict.fromkeys(x for own in saved for x in variables(own)))
        early = [
            _with_slot_outputs(*each, len(links.kept), extra)
            for each in zip(splits, saved, strict=True)
        ]
        late = [_with_slot_inputs(*each, passed) for each in zip(splits, saved, strict=True)]
        operands = [
            second.invars[0],
            *passed,
            *(x for n, x in enumerate(given) if n not in sources),
        ]
        return (
            first.replace(outvars=results, params=_with_branches(first, early)),
            second.replace(invars=operands, params=_with_branches(second, late)),
        )

    def _join_and_split(self, earlier: Any, later: Any, links: _Links) -> SplitJaxpr:
        first, second = (without_fusion(body, self.compiler) for body in (earlier, later))
        ends = [*first.invars, *first.outvars]
        own = {n: Var(x.aval) for n, x in enumerate(second.invars) if n not in links.sources}
        operands = [own.get(n) or ends[links.sources[n]] for n in range(len(second.invars))]
        inliner = Inliner(calls=())
        results = inliner.append(second, operands, new_source_info())
        inputs, eqns = [*first.invars, *own.values()], [*first.eqns, *inliner.eqns]
        joint = assemble(inputs, eqns, [*first.outvars, *results], first.debug_info)
        if not any(eqn.primitive.name == "jit" for eqn in eqns):  # which may hold constants
            joint = self.improve(joint)

        made, results = joint.outvars[: len(first.outvars)], joint.outvars[len(first.outvars) :]
        last = set(variables(made))
        positions = (n for n, eqn in enumerate(joint.eqns) if not last.isdisjoint(eqn.outvars))
        boundary, kept = 1 + max(positions, default=-1), [made[n] for n in links.kept]
        eqns = self.rewrite(_with_ends(joint, joint.invars, [*kept, *results]))  # nested loops
        count = len(first.invars)
        early = assemble(joint.invars[:count], eqns[:boundary], kept, first.debug_info)
        late = assemble(joint.invars[count:], eqns[boundary:], results, second.debug_info)
        return split_in_order(early, late, self.compiler)


def _is_candidate(eqn: JaxprEqn) -> bool:
    is_plain = not eqn.effects and not eqn.params.get("branches_platforms")
    return is_plain and builtin_name(eqn) in ("cond", "scan")


def _are_paired(first: JaxprEqn, second: JaxprEqn) -> bool:
    """Tell whether `second` reads results of `first`, with as many steps or in the same branch."""
    if first.primitive is not second.primitive:
        return False
    if first.primitive.name == "scan":
        stacked = first.outvars[len(carries_of(first)) :]
        return not set(stacked).isdisjoint(variables(second.invars[carries_of(second).stop :]))
    is_alike = len(first.params["branches"]) == len(second.params["branches"])
    reads = not set(first.outvars).isdisjoint(variables(second.invars))
    return is_alike and reads and first.invars[0] is second.invars[0]


def _total_bytes(values: Sequence[Any]) -> int:
    return sum(bytes_of(value.aval) for value in values if not isinstance(value, DropVar))


def _with_ends(jaxpr: Jaxpr, inputs: Sequence[Var], outputs: Sequence[Atom]) -> Jaxpr:
    return assemble(inputs, jaxpr.eqns, outputs, jaxpr.debug_info)


def _assign_slots(
    halves: SplitJaxpr, outside: Sequence[Atom], slots: dict[Any, list[Var]]
) -> list[Atom]:
    """Return where each saved value is outside its branch. New ones take or add `slots`."""
    inside, taken = [*halves.early.invars, *halves.early.outvars], Counter[Any]()

    def slot_for(aval: Any) -> Var:
        taken[aval] += 1
        if len(slots[aval]) < taken[aval]:
            slots[aval].append(Var(aval))
        return slots[aval][taken[aval] - 1]

    positions = halves.saved_positions
    return [outside[n] if n < len(outside) else slot_for(inside[n].aval) for n in positions]


def _with_slot_outputs(
    halves: SplitJaxpr, saved: Sequence[Atom], kept: int, slots: Sequence[Var]
) -> Jaxpr:
    """Return the early half with a result for each slot: a saved value, or else zeros."""
    early, inliner = halves.early, Inliner()
    inside = [*early.invars, *early.outvars]
    filled = {id(x): inside[n] for x, n in zip(saved, halves.saved_positions, strict=True)}

    def zeros(aval: Any) -> Atom:
        with plain_settings(x64=aval.dtype.itemsize >= 8):
            jaxpr, _ = trace(lambda: [ad_util.zeros_like_aval(aval)], [])
        return inliner.append(jaxpr, [], new_source_info())[0]

    extra = [filled[id(slot)] if id(slot) in filled else zeros(slot.aval) for slot in slots]
    outputs = [*early.outvars[:kept], *extra]
    return assemble(early.invars, [*early.eqns, *inliner.eqns], outputs, early.debug_info)


def _with_slot_inputs(halves: SplitJaxpr, saved: Sequence[Atom], passed: Sequence[Var]) -> Jaxpr:
    """Return the late half as a function of what any branch has saved, and of its own inputs."""
    late, inliner = halves.late, Inliner(calls=())
    inputs = {var: Var(var.aval) for var in passed}
    own = late.invars[len(saved) :]
    outputs = inliner.append(late, [*substitute(saved, inputs), *own], new_source_info())
    return assemble([*inputs.values(), *own], inliner.eqns, outputs, late.debug_info)


def _with_branches(cond: JaxprEqn, branches: Sequence[Jaxpr]) -> dict[str, Any]:
    return {**cond.params, "branches": tuple(map(close, branches))}
