"""Partial evaluation: splitting a jaxpr into what can run now and what must wait for late inputs.

For a derivative the late inputs are the tangents. The compiler chooses which early values are
saved as residuals, and the late part rematerializes the others. Here it has chosen to save `x`:

    e = exp(x);  y = sin(e);  dy = dx * e * cos(e)
    ->
    early(x):      e = exp(x);  return sin(e)
    late(x, dx):   e = exp(x);  return dx * e * cos(e)
"""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from jax._src.interpreters import partial_eval as pe
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Var

from fusedsl_primitives.cse import find_duplicates, without_duplicates
from fusedsl_primitives.inlining import inline
from fusedsl_primitives.jaxprs import (
    Atom,
    assemble,
    close,
    dependent_outputs,
    dependents,
    drop_dead_code,
    invert,
    keep,
    reads_any,
    rewire,
    substitute,
    variables,
)
from fusedsl_primitives.primitive import Compiler, bind_fusion
from fusedsl_primitives.repeats import BY_CHOICE, mark_rematerialized


@dataclass(frozen=True)
class SplitJaxpr:
    early: Jaxpr  # early inputs -> early outputs, then the residuals that are neither
    late: Jaxpr  # residuals, then late inputs -> late outputs
    is_late_output: list[bool]
    saved_positions: list[int]  # among the inputs of `early` followed by its outputs

    def run_early(self, compiler: Compiler, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Run the early part, and return its outputs and the residuals."""
        results = bind_fusion(compiler, self.early, inputs)
        available = [*inputs, *results]
        saved = [available[position] for position in self.saved_positions]
        return results[: self.is_late_output.count(False)], saved


def split(whole: Jaxpr, is_late_input: Sequence[bool], compiler: Compiler) -> SplitJaxpr:
    late_values = dependents(whole, is_late_input)
    is_late = [reads_any(eqn, late_values) for eqn in whole.eqns]
    return _split(whole, is_late_input, is_late, dependent_outputs(whole, is_late_input), compiler)


def split_in_order(first: Jaxpr, second: Jaxpr, compiler: Compiler) -> SplitJaxpr:
    """Split so that all of `second` is late. It may read any variable of `first`."""
    whole = assemble(
        [*first.invars, *second.invars],
        [*first.eqns, *second.eqns],
        [*first.outvars, *second.outvars],
        first.debug_info,
    )

    def mask(early: Sized, late: Sized) -> list[bool]:
        return [False] * len(early) + [True] * len(late)

    inputs, eqns = mask(first.invars, second.invars), mask(first.eqns, second.eqns)
    return _split(whole, inputs, eqns, mask(first.outvars, second.outvars), compiler)


def _split(
    whole: Jaxpr,
    is_late_input: Sequence[bool],
    is_late_eqn: Sequence[bool],
    is_late_output: list[bool],
    compiler: Compiler,
) -> SplitJaxpr:
    early_eqns, late_eqns = keep(whole.eqns, invert(is_late_eqn)), keep(whole.eqns, is_late_eqn)
    late_values = {*keep(whole.invars, is_late_input), *(x for e in late_eqns for x in e.outvars)}
    originals = find_duplicates(early_eqns)
    merged = without_duplicates(early_eqns, originals)
    inputs = keep(whole.invars, invert(is_late_input))
    outputs = substitute(keep(whole.outvars, invert(is_late_output)), originals)
    late_outputs = keep(whole.outvars, is_late_output)

    def read_by(eqns: list[JaxprEqn], results: Sequence[Atom] = ()) -> list[Var]:
        read = substitute([*(x for eqn in eqns for x in eqn.invars), *results], originals)
        return [var for var in dict.fromkeys(variables(read)) if var not in late_values]

    # A checkpoint has chosen already: what it reads is what its policy saves.
    chosen = set(read_by([eqn for eqn in late_eqns if eqn.primitive.name == "remat2"]))
    needed = read_by(late_eqns, late_outputs)
    saved = [var for var in needed if var in chosen]
    forward = assemble(inputs, merged, [*outputs, *saved], whole.debug_info)
    cut = compiler.choose_saved(forward, [var for var in needed if var not in chosen])
    saved = list(dict.fromkeys([*saved, *cut]))

    at_hand = {*inputs, *variables(outputs)}
    outputs += [var for var in saved if var not in at_hand]
    early, _ = drop_dead_code(assemble(inputs, merged, outputs, whole.debug_info))
    late = assemble(
        [*saved, *keep(whole.invars, is_late_input)],
        *_with_recomputation(late_eqns, late_outputs, early_eqns, set(saved), originals),
        whole.debug_info,
    )
    early, late = mark_rematerialized(early, late, BY_CHOICE, originals=originals)
    positions = {atom: i for i, atom in enumerate([*inputs, *outputs]) if isinstance(atom, Var)}
    return SplitJaxpr(early, late, is_late_output, [positions[var] for var in saved])


def split_as_jax_does(whole: Jaxpr, is_late_input: Sequence[bool]) -> tuple[SplitJaxpr, list[Any]]:
    """Split with no rematerialization. Also return constants for before the early inputs."""
    *closed, is_late_output, saved = pe.partial_eval_jaxpr_nounits(
        close(whole), tuple(is_late_input), False
    )
    (early, early_consts), (late, late_consts) = map(inline, closed)
    # The early half takes the late one's constants too, so that they can be saved.
    passed = [Var(var.aval) for var in late.invars[: len(late_consts)]]
    early = assemble([*passed, *early.invars], early.eqns, early.outvars, early.debug_info)
    end = len(early.invars) + len(early.outvars)
    positions = [*range(len(passed)), *range(end - len(saved), end)]
    return SplitJaxpr(early, late, list(is_late_output), positions), [*late_consts, *early_consts]


def _with_recomputation(
    late: list[JaxprEqn],
    results: list[Atom],
    early: list[JaxprEqn],
    saved: set[Var],
    originals: Mapping[Var, Var],
) -> tuple[list[JaxprEqn], list[Atom]]:
    """Put before `late` the equations of `early` that lead from `saved` to it and its `results`.

    Duplicates stay apart until they are compiled: merged, they would regroup a second derivative.
    """
    as_saved = {var: original for var, original in originals.items() if original in saved}
    given = saved.union(as_saved)
    missing = set(variables([*(x for eqn in late for x in eqn.invars), *results])) - given
    repeated = []
    for eqn in reversed(early):
        if not missing.isdisjoint(eqn.outvars):
            outvars = [DropVar(var.aval) if var in given else var for var in eqn.outvars]
            repeated.append(eqn.replace(outvars=outvars))
            missing.update(var for var in variables(eqn.invars) if var not in given)
    eqns = [rewire(eqn, as_saved) for eqn in (*reversed(repeated), *late)]
    return eqns, substitute(results, as_saved)
