"""Lowering a fusion into a module of its own, which its compiler can keep for another process.

The module reaches its caller by way of its bytecode even when it is new. So the caller is the same
in the first process and in the second, and JAX's persistent cache knows it there.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jax._src import sharding_impls, source_info_util
from jax._src.interpreters import mlir
from jax._src.lib import jax_mlir_ext
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import func

from fusedsl_primitives.fingerprints import fingerprint

Rule = Callable[..., Sequence[Any]]


class Module(NamedTuple):
    """StableHLO with a function `main`, which takes hoisted constants and then the operands."""

    bytecode: bytes
    targets: Sequence[str]  # of its custom calls


@runtime_checkable
class Keeper(Protocol):
    """A compiler that keeps the modules of its fusions."""

    def may_keep(self) -> bool:
        """Tell whether the compiler's own fields, a jaxpr and a site settle what it makes."""

    def recall(self, key: str) -> bytes | None:
        """Return the bytecode that was kept under `key`, once XLA can call all its targets."""

    def keep(self, key: str, module: Module) -> None:
        """Keep `module`, unless a later process could not use it."""


def is_for_one_cpu(ctx: mlir.LoweringRuleContext) -> bool:
    """Tell whether lowering is for one CPU, where it makes a module and registers nothing."""
    module, axes = ctx.module_context, ctx.module_context.axis_context
    is_alone = isinstance(axes, sharding_impls.ShardingContext) and axes.num_devices == 1
    is_plain = not module.lowering_parameters.for_export and not ctx.dim_var_values
    return is_alone and is_plain and list(module.platforms) == ["cpu"]


def lower_or_recall(
    ctx: mlir.LoweringRuleContext, args: Sequence[Any], rule: Rule, keeper: Keeper, facts: Any
) -> Sequence[Any]:
    """Do what `rule(ctx, *args)` does, which must depend only on `ctx` and on `facts`."""
    if (key := _key_of(ctx, facts)) is None:
        return rule(ctx, *args)
    operands = [*ctx.const_lowering.values(), *args]
    if (bytecode := keeper.recall(key)) is None:
        keeper.keep(key, module := _lower_apart(ctx, operands, rule))
        bytecode = module.bytecode
    return _inline_module(ctx.module_context, bytecode, operands)


def _key_of(ctx: mlir.LoweringRuleContext, facts: Any) -> str | None:
    module, here = ctx.module_context, source_info_util.current()
    constants: dict[Any, Any] = ctx.const_lowering  # by id, in JAX 0.10 paired with an aval
    ids = (key[0] if isinstance(key, tuple) else key for key in constants)
    hoisted = {array: position for position, array in enumerate(ids)}
    return fingerprint(
        facts,
        [ctx.avals_in, ctx.avals_out, ctx.jaxpr_eqn_ctx, ctx.traceback, str(ctx.name_stack)],
        [module.lowering_parameters, module.all_default_mem_kind],
        [here.traceback, str(here.name_stack)],  # which kernels get as theirs
        [str(value.type) for value in constants.values()],
        with_lines=True,
        hoisted=hoisted,
    )


def _lower_apart(ctx: mlir.LoweringRuleContext, operands: Sequence[Any], rule: Rule) -> Module:
    apart, types = _empty_like(ctx.module_context), [operand.type for operand in operands]
    main: Any = func.FuncOp("main", ir.FunctionType.get(types, []), ip=apart.ip)
    apart.symbol_table.insert(main)
    body, count = main.add_entry_block(), len(ctx.const_lowering)
    parameters = list(body.arguments)
    hoisted = dict(zip(ctx.const_lowering, parameters[:count], strict=True))
    with ir.InsertionPoint(body):
        inner = ctx.replace(module_context=apart, const_lowering=hoisted)
        results = list(rule(inner, *parameters[count:]))
        func.return_(results)
    signature = ir.FunctionType.get(types, [result.type for result in results])
    main.attributes["function_type"] = ir.TypeAttr.get(signature)
    return Module(mlir.module_to_bytecode(apart.module), _targets_in(apart.module))


def _empty_like(outer: mlir.ModuleContext) -> mlir.ModuleContext:
    """Return a context with no functions, and none of the caches that would point at some."""
    return mlir.ModuleContext(
        platforms=outer.platforms,
        backend=outer.backend,
        axis_context=outer.axis_context,
        keepalives=outer.keepalives,
        channel_iterator=outer.channel_iterator,
        host_callbacks=outer.host_callbacks,
        lowering_parameters=outer.lowering_parameters,
        context=outer.context,
        traceback_caches=outer.traceback_caches,
        all_default_mem_kind=outer.all_default_mem_kind,
    )


def _targets_in(module: ir.Module) -> list[str]:
    targets = set()

    def note(operation: Any) -> Any:
        if operation.name.endswith(".custom_call"):
            targets.add(operation.attributes["call_target_name"].value)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    return sorted(targets)


def _inline_module(
    outer: mlir.ModuleContext, bytecode: bytes, operands: Sequence[Any]
) -> Sequence[Any]:
    module = ir.Module.parse(bytecode, outer.context)
    name = mlir.merge_mlir_modules(outer.module, "fusion", module, dst_symtab=outer.symbol_table)
    main = outer.symbol_table[name]
    with ir.Location.unknown():  # or it would be added to the location of every operation
        results = jax_mlir_ext.inlined_func_call(main.operation, operands)
    outer.symbol_table.erase(main)
    return results
