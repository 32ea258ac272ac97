"""Calls that XLA partitions by asking us for the code of one shard.

Shardings are only settled while XLA compiles, so until then a call carries a rule by which they
propagate. This is the engine behind `custom_partitioning`, which cannot be used from a lowering
rule: it needs the devices, and a named mesh for collectives.
"""

import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import jax
from jax._src import core, sharding_impls, xla_bridge
from jax._src import custom_partitioning_sharding_rule as sdy
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax.extend.core import Primitive

from fusedsl_primitives.layouts import DEVICE_AXIS, Factors, Layout, choose_layout
from fusedsl_primitives.sites import without_mesh

_TARGET = "FusedslPartitioned"


@dataclass(frozen=True, eq=False)
class Partitionable:
    operands: Sequence[Factors]
    results: Sequence[Factors]
    arrays: frozenset[Factors]  # of every array in the computation
    result_types: Sequence[jax.ShapeDtypeStruct]
    on_shards: Callable[[Layout], Callable[..., Sequence[Any]]]

    def __call__(self, *operands: Any) -> list[Any]:
        return list(_partitioned_p.bind(*operands, call=self))


@dataclass(frozen=True, eq=False)
class _Pending:
    """A lowered call, until XLA asks for its code, which it may do on another thread."""

    call: Partitionable
    operand_types: Sequence[Any]
    devices: int
    platforms: Sequence[str]
    backend: Any
    has_x64: bool
    modules: dict[Layout, bytes] = field(default_factory=dict)


_pending: weakref.WeakValueDictionary[bytes, _Pending] = weakref.WeakValueDictionary()


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, call: Partitionable) -> Any:
    module = ctx.module_context
    pending = _Pending(
        call,
        ctx.avals_in,
        module.axis_context.num_devices,  # type: ignore[union-attr]
        ctx.platforms or module.platforms,
        module.backend,
        jax.enable_x64.value,
    )
    # Never the same twice: a program from the persistent cache would find no kernels loaded.
    key = uuid.uuid4().hex
    _pending[key.encode()] = pending
    module.add_keepalive(pending)
    types = [mlir.aval_to_ir_type(module, aval) for aval in ctx.avals_out]
    op = mlir.custom_call(_TARGET, result_types=types, operands=args, backend_config=key)
    op.attributes["sdy.sharding_rule"] = _sharding_rule(call, [arg.type for arg in args], types)
    return op.results


def _sharding_rule(
    call: Partitionable, operand_types: list[ir.Type], result_types: list[ir.Type]
) -> Any:
    unique = count()

    def mapping(factors: Factors) -> sdy.ArrayMapping:
        return sdy.ArrayMapping(*(f"w{next(unique)}" if f is None else f"f{f}" for f in factors))

    rule = sdy.SdyShardingRule(*(tuple(map(mapping, s)) for s in (call.operands, call.results)))
    return sdy.sdy_sharding_rule_to_mlir(rule, operand_types, result_types)


def _partition(
    _: Any, operand_shardings: Any, result_shape: Any, result_sharding: Any, key: bytes
) -> tuple[bytes, list[Any], Any]:
    pending = _pending[key]
    call, is_tuple = pending.call, result_shape.is_tuple()
    wishes = zip(
        [type_.shape for type_ in (*pending.operand_types, *call.result_types)],
        [*call.operands, *call.results],
        [
            *operand_shardings,
            *(result_sharding.tuple_elements() if is_tuple else [result_sharding]),
        ],
        strict=False,  # one sharding may stand for a whole tuple
    )
    layout = choose_layout(pending.devices, wishes, call.arrays)
    if layout not in pending.modules:
        pending.modules[layout] = _module_for_shard(pending, layout)
    results = [layout.sharding(factors) for factors in call.results]
    packed = (
        xla_client.HloSharding.tuple_sharding(result_shape, results) if is_tuple else results[0]
    )
    return pending.modules[layout], [layout.sharding(factors) for factors in call.operands], packed


def _module_for_shard(pending: _Pending, layout: Layout) -> bytes:
    mesh: Any = jax.sharding.AbstractMesh((layout.devices,), (DEVICE_AXIS,))
    axis_env = [(DEVICE_AXIS, layout.devices)]
    shards = [
        jax.ShapeDtypeStruct(layout.shard_shape(type_.shape, factors), type_.dtype)
        for type_, factors in zip(pending.operand_types, pending.call.operands, strict=True)
    ]

    def on_shard(*operands: Any) -> list[Any]:
        # A broadcast's shard may be its operand's. XLA would then take the one array for the other.
        results, given = pending.call.on_shards(layout)(*operands), {x.shape for x in operands}
        return [jax.lax.optimization_barrier(x) if x.shape in given else x for x in results]

    with jax.enable_x64(pending.has_x64), without_mesh():
        traced = jax.make_jaxpr(on_shard, axis_env=axis_env)(*shards)
        with core.extend_axis_env_nd(axis_env):
            module = mlir.build_mlir_module_helper(
                traced,
                name="fusedsl_shard",
                platforms=pending.platforms,
                backend=pending.backend,
                axis_context=sharding_impls.SPMDAxisContext(mesh, frozenset([DEVICE_AXIS])),
            )
    return mlir.module_to_bytecode(module)


_partitioned_p = Primitive("partitioned")
_partitioned_p.multiple_results = True
_partitioned_p.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(t.shape, t.dtype) for t in call.result_types]
)
mlir.register_lowering(_partitioned_p, _lower)

# The rule does the propagation, so the two callbacks for it have nothing to add.
_register = partial(
    xla_client.register_custom_call_partitioner,
    name=_TARGET,
    prop_user_sharding=lambda sharding, *_: sharding,
    partition=_partition,
    infer_sharding_from_operands=lambda *_: None,
)
_register()
xla_bridge.register_plugin_callbacks(_register)
