"""Splitting a jaxpr into what can run now and what must wait for its late inputs.

For a derivative the late inputs are the tangents. The compiler chooses which early values are
saved for the late half, which recomputes the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax._src.interpreters import partial_eval as pe
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Var

from fusedsl_primitives.cse import merge_duplicates
from fusedsl_primitives.inlining import inline
from fusedsl_primitives.jaxprs import (
    assemble,
    close,
    dependent_outputs,
    dependents,
    drop_dead_code,
    invert,
    keep,
    reads_any,
    variables,
)
from fusedsl_primitives.primitive import Compiler, bind_fusion
from fusedsl_primitives.repeats import BY_CHOICE, mark_repeated


@dataclass(frozen=True)
class Halves:
    early: Jaxpr  # early inputs -> early outputs, then saved values that are neither
    late: Jaxpr  # saved values, then late inputs -> late outputs
    is_late_output: list[bool]
    saved_positions: list[int]  # among the inputs of `early` followed by its outputs

    def run_early(self, compiler: Compiler, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The early outputs and the saved values."""
        results = bind_fusion(compiler, self.early, inputs)
        available = [*inputs, *results]
        saved = [available[position] for position in self.saved_positions]
        return results[: self.is_late_output.count(False)], saved


def split(whole: Jaxpr, is_late_input: Sequence[bool], compiler: Compiler) -> Halves:
    # Merging equations on tangents would regroup the sums of their transposes.
    whole = merge_duplicates(whole, leave=dependents(whole, is_late_input))
    late_values = dependents(whole, is_late_input)
    is_late_output = dependent_outputs(whole, is_late_input)
    early_eqns = [eqn for eqn in whole.eqns if not reads_any(eqn, late_values)]
    late_eqns = [eqn for eqn in whole.eqns if reads_any(eqn, late_values)]
    inputs = keep(whole.invars, invert(is_late_input))
    outputs = keep(whole.outvars, invert(is_late_output))

    read_late = dict.fromkeys(var for eqn in late_eqns for var in variables(eqn.invars))
    needed = [var for var in read_late if var not in late_values]
    forward = assemble(inputs, early_eqns, outputs, whole.debug_info)
    # A checkpoint has chosen already: what it reads is what its policy saves.
    checkpoints = [eqn for eqn in late_eqns if eqn.primitive.name == "remat2"]
    chosen = {var for eqn in checkpoints for var in variables(eqn.invars)}
    saved = [var for var in needed if var in chosen]
    forward = forward.replace(outvars=[*outputs, *saved])
    cut = compiler.choose_saved(forward, [var for var in needed if var not in chosen])
    saved = list(dict.fromkeys([*saved, *cut]))

    at_hand = {*inputs, *variables(outputs)}
    outputs += [var for var in saved if var not in at_hand]
    early, _ = drop_dead_code(assemble(inputs, early_eqns, outputs, whole.debug_info))
    late = assemble(
        [*saved, *keep(whole.invars, is_late_input)],
        [*_recomputation(early_eqns, needed, set(saved)), *late_eqns],
        keep(whole.outvars, is_late_output),
        whole.debug_info,
    )
    early, late = mark_repeated(early, late, BY_CHOICE)
    positions = {atom: i for i, atom in enumerate([*inputs, *outputs]) if isinstance(atom, Var)}
    return Halves(early, late, is_late_output, [positions[var] for var in saved])


def split_as_jax_does(whole: Jaxpr, is_late_input: Sequence[bool]) -> tuple[Halves, list[Any]]:
    """Give halves that recompute nothing, and the constants that go before the early inputs."""
    *closed, is_late_output, saved = pe.partial_eval_jaxpr_nounits(
        close(whole), tuple(is_late_input), False
    )
    (early, early_consts), (late, late_consts) = map(inline, closed)
    # The early half takes the late one's constants too, so that they can be saved.
    passed = [Var(var.aval) for var in late.invars[: len(late_consts)]]
    early = assemble([*passed, *early.invars], early.eqns, early.outvars, early.debug_info)
    end = len(early.invars) + len(early.outvars)
    positions = [*range(len(passed)), *range(end - len(saved), end)]
    return Halves(early, late, list(is_late_output), positions), [*late_consts, *early_consts]


def _recomputation(eqns: list[JaxprEqn], needed: list[Var], saved: set[Var]) -> list[JaxprEqn]:
    """The equations that lead from `saved` to `needed`."""
    missing = set(needed) - saved
    repeated = []
    for eqn in reversed(eqns):
        if not missing.isdisjoint(eqn.outvars):
            outvars = [DropVar(var.aval) if var in saved else var for var in eqn.outvars]
            repeated.append(eqn.replace(outvars=outvars))
            missing.update(var for var in variables(eqn.invars) if var not in saved)
    return repeated[::-1]
