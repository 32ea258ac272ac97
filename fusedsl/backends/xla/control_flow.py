"""Runs a loop or a branch as JAX's own, in the form that the importer reads back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import fusedsl_primitives as primitives  # an unsupported JAX has only some of its names
from fusedsl.ir.control_flow import RegionOp, ScanOp, SwitchOp, WhileOp
from fusedsl.ir.edit.cloner import extract

Arrays = Sequence[Any]
Evaluate = Callable[..., list[Any]]  # from a Fusion and its arguments to its results


def run_region(region: RegionOp, operands: Arrays, evaluate: Evaluate) -> list[Any]:
    """Apply `region` to JAX values. `evaluate` runs its bodies."""
    if axes := frozenset().union(*map(_mesh_axes_of, operands)):
        # Under `shard_map`, JAX wants a carry to vary along the same axes in every step.
        operands, evaluate = _varying(axes, operands), partial(_evaluate_varying, axes, evaluate)
    match region:
        case ScanOp():
            return _scan(region, operands, evaluate)
        case WhileOp():
            return _while(region, operands, evaluate)
        case SwitchOp():
            branches = [partial(evaluate, body) for body in region.bodies]
            return lax.switch(operands[0], branches, *operands[1:])
    raise NotImplementedError(type(region))


def _mesh_axes_of(array: Any) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def _varying(axes: frozenset[Any], arrays: Arrays) -> list[Any]:
    return [lax.pcast(x, tuple(axes - _mesh_axes_of(x)), to="varying") for x in arrays]


def _evaluate_varying(axes: frozenset[Any], evaluate: Evaluate, *arguments: Any) -> list[Any]:
    return _varying(axes, evaluate(*arguments))


def _scan(loop: ScanOp, operands: Arrays, evaluate: Evaluate) -> list[Any]:
    invariants, first = operands[: loop.num_invariants], list(operands[loop.carried])
    if loop.length == 0:  # which `lax.scan` refuses under `jax.disable_jit`
        return [*first, *(jnp.zeros(x.sizes, x.dtype) for x in loop.outputs[loop.num_carries :])]

    def step(carries: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
        results = evaluate(loop.body, *invariants, *carries, *rows)
        return results[: loop.num_carries], results[loop.num_carries :]

    stacks = list(operands[loop.carried.stop :])
    last, stacks = lax.scan(step, first, stacks, loop.length, loop.reverse)  # type: ignore
    return [*last, *stacks]


def _while(loop: WhileOp, operands: Arrays, evaluate: Evaluate) -> list[Any]:
    test, step = (
        partial(evaluate, extract(loop.body.name, loop.body.inputs, results))
        for results in ([loop.test], loop.next_carries)
    )
    invariants, first = operands[: loop.num_invariants], list(operands[loop.carried])
    if loop.test.shape:
        return primitives.batched_while(test, step, invariants, first)
    return lax.while_loop(
        lambda carries: test(*invariants, *carries)[0],
        lambda carries: step(*invariants, *carries),
        first,
    )
