"""Fusing arrays that XLA will cut into shards, in a way that is not known yet.

Each segment becomes a call that says which of its axes must be cut alike. When XLA has settled the
shardings, the segment is compiled for one shard.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import jax

from fusedsl.errors import Refusal
from fusedsl.frontend.unfused import fenced, guarded
from fusedsl.generate import segment_for
from fusedsl.ir.base import Expr, TensorType
from fusedsl.ir.cloner import Cloner, extract, rewrite
from fusedsl.ir.dtypes import BOOL
from fusedsl.ir.fusion import Fusion, FusionGuard, exprs_behind, located_at
from fusedsl.ir.identity import structure
from fusedsl.ir.nodes import ElementwiseOp, OpaqueOp, ReductionOp, ViewOp
from fusedsl.ir.tensor import TensorView, add_input, define, redefine
from fusedsl.ir.views import Broadcast, Reshape, Transpose
from fusedsl.ops.creation import constant
from fusedsl.overwriting import Pairs, overwrite_inputs
from fusedsl.program import Program, ShardedCall, shielded
from fusedsl.schedule.planning import cut_out
from fusedsl.schedule.target import Target
from fusedsl.sharding.factors import factors_of, works_on_any_shards
from fusedsl.sharding.shard import one_shard
from fusedsl_primitives import Layout, Partitionable

Generate = Callable[[Fusion], Fusion]  # replaces the segments on one device by kernels

_MOVES_DATA = Refusal(
    "it may need data from other devices, and XLA sends only what is needed",
    "call the function inside shard_map, where each device works on its own data",
)


def partition(
    fusion: Fusion, target: Target, strict: bool, keeps_bits: bool, generate: Generate
) -> Fusion:
    """With `strict`, kernels also take operations for which an axis must stay whole.

    With `keeps_bits` they take such segments, since another fusion repeats their arithmetic.
    """
    fusion = rewrite(fusion, partial(_kept_or_left, strict=strict))
    cloner = Cloner(fusion.name, fusion.inputs)
    calls: dict[Hashable, _Call] = {}
    for part in segment_for(fusion, target):
        if isinstance(part, OpaqueOp):
            cloner.copy([part])
            continue
        alone = cut_out(part, f"{fusion.name}_{len(calls)}").fusion
        if (key := structure(alone)) not in calls:
            calls[key] = _Call(alone, strict or keeps_bits, generate)
        operands, last = cloner.clones_of(part.inputs), part.stages[-1].tensor.definition
        with FusionGuard(cloner.fusion), located_at(last.location if last else None):
            cloner.moved.update(zip(part.outputs, calls[key].define(operands), strict=True))
    cloner.fusion.aliases = dict(fusion.aliases)
    return overwrite_inputs(cloner.finish(fusion.outputs))


def _kept_or_left(expr: Expr, operands: Sequence[TensorView], strict: bool) -> Sequence[TensorView]:
    if isinstance(expr, OpaqueOp) or works_on_any_shards(expr):
        return redefine(expr, operands)
    is_free = isinstance(expr, ViewOp) and isinstance(expr.view, Reshape)
    if strict and not is_free:
        return redefine(expr, operands)
    # Arithmetic ends in a kernel's call, and a fence after that would only cost communication.
    pairs = zip(operands, guarded(expr, operands), strict=True)
    operands = [x if isinstance(x.definition, ElementwiseOp | ReductionOp) else y for x, y in pairs]
    distinct = dict(zip(expr.inputs, operands, strict=True))
    alone = extract(expr.label, list(distinct), expr.outputs)
    return _by_xla(alone, list(distinct.values()), None if is_free else _MOVES_DATA)


def _by_xla(
    fusion: Fusion, operands: Sequence[TensorView], refusal: Refusal | None
) -> Sequence[TensorView]:
    label, types = fusion.exprs()[-1].label, tuple(tensor.type for tensor in fusion.outputs)
    return define(OpaqueOp(tuple(operands), label, refusal, Program(fusion), types))


class _Call:
    """What all equal segments share."""

    def __init__(self, fusion: Fusion, strict: bool, generate: Generate) -> None:
        self.fusion, self.sources = fusion, list(range(len(fusion.inputs)))
        self.factors = factors_of(fusion)
        if self._has_whole_axes():
            self.fusion, self.sources = _untangled(fusion)
            self.factors = factors_of(self.fusion)
        if not self.sources:  # XLA takes a sharding rule only from a call with an operand
            self.factors[add_input(self.fusion, TensorType((), BOOL))] = ()
        self.is_left = self._has_whole_axes() and not strict
        self.generate, self.overwriting = generate, cache(self._overwriting)

    def _overwriting(self, pairs: Pairs) -> tuple[Any, Callable[[Layout], Program]]:
        """Makes what runs the call, and its program on each layout, with these aliases."""
        inputs, outputs = self.fusion.inputs, self.fusion.outputs

        @cache
        def on_shards(layout: Layout) -> Program:
            local = one_shard(self.fusion, self.factors, layout)
            local.aliases = {
                new: old for new, old in pairs if local.outputs[new].type == local.inputs[old].type
            }
            return Program(self.generate(local))

        run = Partitionable(
            operands=[self.factors[tensor] for tensor in inputs],
            results=[self.factors[tensor] for tensor in outputs],
            arrays=frozenset(self.factors.values()),
            result_types=[jax.ShapeDtypeStruct(*tensor.type) for tensor in outputs],
            on_shards=on_shards,
        )
        return shielded(run), on_shards

    def define(self, inputs: Sequence[TensorView]) -> Sequence[TensorView]:
        operands = tuple(inputs[source] for source in self.sources) or (constant(False, BOOL),)
        if self.is_left:
            return list(map(fenced, _by_xla(self.fusion, operands, _MOVES_DATA)))  # like a kernel's
        types = tuple(tensor.type for tensor in self.fusion.outputs)
        (run, on_shards), name = self.overwriting(()), self.fusion.name
        return define(ShardedCall(operands, name, None, run, types, on_shards, self.overwriting))

    def _has_whole_axes(self) -> bool:
        return any(None in factors for factors in self.factors.values())


def _untangled(fusion: Fusion) -> tuple[Fusion, list[int]]:
    """A copy in which each broadcast or transpose has an operand of its own, where that is free.

    In `x[:, None] - x`, the two readers need `x` cut in different ways. Also gives, for each input
    of the copy, the position of the input that it stands for.
    """
    sources = list(range(len(fusion.inputs)))
    position = {tensor: place for place, tensor in enumerate(fusion.inputs)}

    def afresh(tensor: TensorView, copies: dict[TensorView, TensorView]) -> TensorView:
        if tensor not in copies and (expr := tensor.definition) is not None:
            behind = {} if _turns(expr) else copies
            copies[tensor] = redefine(expr, [afresh(x, behind) for x in expr.inputs])[0]
        elif tensor not in copies:
            sources.append(position[tensor])
            copies[tensor] = add_input(cloner.fusion, tensor.type)
        return copies[tensor]

    def rule(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        if _turns(expr) and not any(isinstance(e, ReductionOp) for e in exprs_behind([expr])):
            operands = [afresh(expr.inputs[0], {})]
        return redefine(expr, operands)

    cloner = Cloner(fusion.name, fusion.inputs, rule)
    copy = cloner.finish(fusion.outputs)
    read = {x for expr in copy.exprs() for x in expr.inputs}
    live = [place for place, tensor in enumerate(copy.inputs) if tensor in read]
    copy.inputs = [copy.inputs[place] for place in live]
    return copy, [sources[place] for place in live]


def _turns(expr: Expr) -> bool:
    return isinstance(expr, ViewOp) and isinstance(expr.view, Broadcast | Transpose)
