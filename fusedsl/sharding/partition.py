"""Fusing arrays that XLA will cut into shards, in a way that is not known yet.

Each segment becomes a call that says which of its axes must be cut alike. When XLA has settled the
shardings, the segment is compiled for one shard.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax

from fusedsl.backends.xla.evaluate import fenced, guarded
from fusedsl.errors import Refusal
from fusedsl.ir.dtypes import BOOL
from fusedsl.ir.edit.cloner import Cloner, extract, rewrite
from fusedsl.ir.edit.removal import drop_unread_inputs
from fusedsl.ir.fusion import Expr, Fusion, TensorType, exprs_behind
from fusedsl.ir.identity import structure
from fusedsl.ir.nodes import ElementwiseOp, GlueOp, OpaqueOp, ReductionOp, XlaOp, is_view
from fusedsl.ir.tensor import TensorView, add_input, define, redefine
from fusedsl.ir.views import Broadcast, Reshape, Transpose
from fusedsl.ops.creation import constant
from fusedsl.passes.simplify import simplify
from fusedsl.program.job import Job, with_result_barrier
from fusedsl.program.overwriting import Pairs, overwrite_inputs
from fusedsl.program.program import Program, ShardedCall, replace_with_calls
from fusedsl.schedule.planning import extract_segment
from fusedsl.schedule.segmenting import cut_into_segments
from fusedsl.segment.segment import Segment
from fusedsl.sharding.factors import factors_of, works_on_any_shards
from fusedsl.sharding.shard import one_shard
from fusedsl_primitives import Layout, Partitionable

Compile = Callable[[Fusion, Job], Fusion]  # replaces the segments on one device by kernels

_MOVES_DATA = Refusal(
    "it may need data from other devices, and XLA sends only what is needed",
    "call the function inside shard_map, where each device works on its own data",
)


def partition(fusion: Fusion, job: Job, compile_fusion: Compile) -> Fusion:
    """Replace each segment by a call that is compiled for its shards by `compile_fusion`.

    Operations for which an axis must stay whole go to XLA, unless the job is strict. So do such
    segments, unless another fusion rematerializes their values.
    """
    fusion = rewrite(simplify(fusion), partial(_keep_or_leave_to_xla, strict=job.is_strict))
    calls: dict[Hashable, _ShardedSegment] = {}

    def call_for(segment: Segment) -> _ShardedSegment:
        alone = extract_segment(segment, f"{fusion.name}_{len(calls)}")[0].fusion
        if (key := structure(alone)) not in calls:
            calls[key] = _ShardedSegment(alone, job, compile_fusion)
        return calls[key]

    fusion, parts = cut_into_segments(fusion, job.target)
    segments = {part: call_for(part) for part in parts if isinstance(part, Segment)}
    return overwrite_inputs(replace_with_calls(fusion, parts, segments)[0], job)


def _keep_or_leave_to_xla(
    expr: Expr, operands: Sequence[TensorView], strict: bool
) -> Sequence[TensorView]:
    if isinstance(expr, OpaqueOp) or works_on_any_shards(expr):
        return redefine(expr, operands)
    is_free = is_view(expr, Reshape)
    if strict and not is_free:
        return redefine(expr, operands)
    # Arithmetic ends in a kernel's call, and a fence after that would only cost communication.
    pairs = zip(operands, guarded(expr, operands), strict=True)
    operands = [x if isinstance(x.definition, ElementwiseOp | ReductionOp) else y for x, y in pairs]
    distinct = dict(zip(expr.inputs, operands, strict=True))
    alone = extract(expr.label, list(distinct), expr.outputs)
    return _define_xla_call(alone, list(distinct.values()), None if is_free else _MOVES_DATA)


def _define_xla_call(
    fusion: Fusion, operands: Sequence[TensorView], refusal: Refusal | None
) -> Sequence[TensorView]:
    label, types = fusion.exprs()[-1].label, tuple(tensor.type for tensor in fusion.outputs)
    call = tuple(operands), label, Program(fusion), types
    return define(GlueOp(*call) if refusal is None else XlaOp(*call, refusal))


class _ShardedSegment:
    """A segment with its factors. Equal segments share one, and so share their kernels."""

    def __init__(self, fusion: Fusion, job: Job, compile_fusion: Compile) -> None:
        self.fusion, self.sources = fusion, list(range(len(fusion.inputs)))
        self.factors = factors_of(fusion)
        if self._has_whole_axes():
            self.fusion, self.sources = _untangle(fusion)
            self.factors = factors_of(self.fusion)
        if not self.sources:  # XLA takes a sharding rule only from a call with an operand
            self.factors[add_input(self.fusion, TensorType((), BOOL))] = ()
        self.is_left = self._has_whole_axes() and not (job.is_strict or job.needs_bitwise_match)
        self.job, self.compile_fusion = job, compile_fusion
        self.overwriting = cache(self._make_call)

    def _make_call(self, pairs: Pairs) -> tuple[Any, Callable[[Layout], Program]]:
        """Make what runs the call, and its program on each layout, with these aliases."""
        inputs, outputs = self.fusion.inputs, self.fusion.outputs

        @cache
        def on_shards(layout: Layout) -> Program:
            local = one_shard(self.fusion, self.factors, layout)
            local.aliases = {
                new: old for new, old in pairs if local.outputs[new].type == local.inputs[old].type
            }
            return Program(self.compile_fusion(local, replace(self.job, name=local.name)))

        run = Partitionable(
            operands=[self.factors[tensor] for tensor in inputs],
            results=[self.factors[tensor] for tensor in outputs],
            arrays=frozenset(self.factors.values()),
            result_types=[jax.ShapeDtypeStruct(*tensor.type) for tensor in outputs],
            on_shards=on_shards,
        )
        return with_result_barrier(run), on_shards

    def call(self, inputs: Sequence[TensorView]) -> Sequence[TensorView]:
        operands = tuple(inputs[source] for source in self.sources) or (constant(False, BOOL),)
        if self.is_left:
            results = _define_xla_call(self.fusion, operands, _MOVES_DATA)
            return list(map(fenced, results))  # like a kernel's
        types = tuple(tensor.type for tensor in self.fusion.outputs)
        (run, on_shards), name = self.overwriting(()), self.fusion.name
        return define(ShardedCall(operands, name, run, types, on_shards, self.overwriting))

    def _has_whole_axes(self) -> bool:
        return any(None in factors for factors in self.factors.values())


def _untangle(fusion: Fusion) -> tuple[Fusion, list[int]]:
    """Copy a Fusion so that each broadcast or transpose has its own operand, where that is free.

    In `x[:, None] - x`, the two readers need `x` cut in different ways. Also return, for each
    input of the copy, the position of the input that it stands for.
    """
    sources = list(range(len(fusion.inputs)))
    position = {tensor: place for place, tensor in enumerate(fusion.inputs)}

    def copy_afresh(tensor: TensorView, copies: dict[TensorView, TensorView]) -> TensorView:
        if tensor not in copies and (expr := tensor.definition) is not None:
            behind = {} if is_view(expr, Broadcast | Transpose) else copies
            copies[tensor] = redefine(expr, [copy_afresh(x, behind) for x in expr.inputs])[0]
        elif tensor not in copies:
            sources.append(position[tensor])
            copies[tensor] = add_input(cloner.fusion, tensor.type)
        return copies[tensor]

    def rule(expr: Expr, operands: Sequence[TensorView]) -> Sequence[TensorView]:
        moves_axes = is_view(expr, Broadcast | Transpose)
        if moves_axes and not any(isinstance(e, ReductionOp) for e in exprs_behind([expr])):
            operands = [copy_afresh(expr.inputs[0], {})]
        return redefine(expr, operands)

    cloner = Cloner(fusion.name, fusion.inputs, rule)
    copy = cloner.finish(fusion.outputs)
    return copy, [sources[place] for place in drop_unread_inputs(copy)]
