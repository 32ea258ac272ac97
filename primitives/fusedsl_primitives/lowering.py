"""Lowering the fusion primitive, which is when its compiler runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax._src.interpreters import mlir
from jax.extend.core import Jaxpr, jaxpr_as_fun

from fusedsl_primitives.donation import overwrites_of
from fusedsl_primitives.fences import run_between_fences, sizes_updated_by_caller
from fusedsl_primitives.fingerprints import in_plain_equations
from fusedsl_primitives.modules import Keeper, is_for_one_cpu, lower_or_recall
from fusedsl_primitives.primitive import Compiler, fusion_p, jaxpr_to_compile
from fusedsl_primitives.safe_forms import run_in_safe_forms
from fusedsl_primitives.settings import plain_settings
from fusedsl_primitives.sites import (
    Site,
    allow_export,
    count_devices,
    off_mesh,
    retype,
    site_of,
    without_mesh,
)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, jaxpr: Jaxpr, compiler: Compiler) -> Any:
    platforms, overwrites = ctx.platforms or ctx.module_context.platforms, overwrites_of(jaxpr)
    sites = {name: site_of(ctx, name, overwrites) for name in platforms}
    rule = partial(_compile, jaxpr, compiler, sites)
    if not (is_for_one_cpu(ctx) and isinstance(compiler, Keeper) and compiler.may_keep()):
        return rule(ctx, *args)
    facts = in_plain_equations(jaxpr, compiler), compiler, sites, sizes_updated_by_caller()
    return lower_or_recall(ctx, args, rule, compiler, facts)


def _compile(
    jaxpr: Jaxpr,
    compiler: Compiler,
    sites: Mapping[str, Site],
    ctx: mlir.LoweringRuleContext,
    *args: Any,
) -> Any:
    flat, consts = jaxpr_to_compile(jaxpr, compiler)

    def run(site: Site, *operands: Any) -> list[Any]:
        operands = (*consts, *operands)
        with without_mesh():
            plain = retype(operands, [off_mesh(jax.typeof(x)) for x in operands])
            program: Callable[..., Sequence[Any]] = partial(compiler.run, flat, site)
            if site.meets_partitioner:
                program = partial(run_in_safe_forms, count_devices(ctx), program)
            if site.is_exported:
                traced = jax.make_jaxpr(program)(*plain)
                allow_export(traced.jaxpr, "fusedsl_")
                program = jaxpr_as_fun(traced)
            return retype(run_between_fences(program, *plain), jaxpr.out_avals)

    rules = {name: mlir.lower_fun(partial(run, site)) for name, site in sites.items()}
    dtypes = {str(getattr(x.aval, "dtype", "")) for e in flat.eqns for x in (*e.invars, *e.outvars)}
    # Pallas's interpreter traces a kernel again as it is lowered.
    with plain_settings(x64=not dtypes.isdisjoint(["float64", "int64", "uint64"])):
        return mlir.lower_per_platform(ctx, compiler.name, rules, None, jaxpr.effects, *args)


mlir.register_lowering(fusion_p, _lower)
