"""Where a fusion is being lowered, and keeping meshes out of the types that its compiler sees.

A kernel knows shapes and dtypes. JAX's types also say how a value lies on a mesh. So a program is
traced without that, and each of JAX's own equations gets its types back for as long as it runs.
"""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any, NamedTuple

import jax
from jax._src import config, core, sharding_impls
from jax._src import mesh as mesh_lib
from jax._src.export import _export
from jax._src.interpreters import mlir
from jax._src.lax import lax, slicing
from jax._src.lax import windowed_reductions as windows
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params

from fusedsl_primitives.cards import Card, find_card
from fusedsl_primitives.jaxprs import bind, open_jaxpr

_LOWER_COMBINERS = frozenset(
    rule.__code__
    for rule in (lax._reduce_lower, slicing._scatter_lower, windows._generic_reduce_window_lower)
)

_IN_COMBINER = "XLA runs no kernel inside a reduction or a scatter", "fuse the caller instead"
_SHARDED_EXPORT = "sharded kernels are exported only inside shard_map", "call it there"
_PARTLY_MANUAL = "shard_map leaves some mesh axes to XLA", "make all manual"


class Overwrite(NamedTuple):
    """XLA puts this result where this operand was, and needs the operand no longer."""

    result: int
    operand: int  # negative: counted from the end, since calls add and drop only leading operands
    waits: bool = False  # for the other operands, since the caller works on this one to make them
    is_carry: bool = False  # of a loop, or else the buffer is donated


class Site(NamedTuple):
    platform: str
    is_partitioned: bool = False  # XLA will cut the arrays into shards after lowering
    is_exported: bool = False
    obstacle: tuple[str, str] | None = None  # why no kernel can run here, and what to change
    card: Card | None = None
    overwrites: tuple[Overwrite, ...] = ()

    @property
    def meets_partitioner(self) -> bool:
        return self.is_partitioned or self.obstacle == _PARTLY_MANUAL


def site_of(
    ctx: mlir.LoweringRuleContext, platform: str, overwrites: tuple[Overwrite, ...] = ()
) -> Site:
    module, axes = ctx.module_context, ctx.module_context.axis_context
    if _is_inside_combiner(ctx):
        return Site(platform, obstacle=_IN_COMBINER)
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        site = site_on(platform, axes.mesh.shape, axes.manual_axes)
    else:
        site = Site(platform, is_partitioned=count_devices(ctx) > 1)
    card = find_card(module.backend.devices() if module.backend else ())
    site = site._replace(card=card, overwrites=overwrites)
    if not module.lowering_parameters.for_export:
        return site
    obstacle = _SHARDED_EXPORT if site.is_partitioned else None
    return site._replace(is_exported=True, obstacle=site.obstacle or obstacle)


def count_devices(ctx: mlir.LoweringRuleContext) -> int:
    axes = ctx.module_context.axis_context
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        return axes.mesh.size
    return getattr(axes, "num_devices", 1)


def _is_inside_combiner(ctx: mlir.LoweringRuleContext) -> bool:
    """Tell whether this is the combiner of a reduction or scatter, where a kernel aborts XLA.

    A rule is lowered into a function of its own, so only Python's stack tells who will call it.
    """
    if any(getattr(aval, "shape", ()) for aval in ctx.avals_out):
        return False
    frames = (frame for frame, _ in walk_stack(inspect.currentframe()))
    return any(frame.f_code in _LOWER_COMBINERS for frame in frames)


def module_being_lowered() -> Mapping[str, Any]:
    """Return the variables of JAX's function that lowers the whole program, if it shows them.

    A rule is told nothing of its neighbours, so this too comes from Python's stack.
    """
    frames = (frame for frame, _ in walk_stack(inspect.currentframe()))
    return next((x.f_locals for x in frames if x.f_code.co_name == "lower_jaxpr_to_module"), {})


def jaxpr_being_lowered() -> Jaxpr | None:
    """Return the whole program around the current lowering rule, or None if it is not shown."""
    return open_jaxpr(module_being_lowered().get("jaxpr"))[0]


def site_on(platform: str, mesh: Mapping[str, int], manual_axes: Collection[str]) -> Site:
    is_partitioned = any(size > 1 for axis, size in mesh.items() if axis not in manual_axes)
    if is_partitioned and manual_axes:
        return Site(platform, obstacle=_PARTLY_MANUAL)
    return Site(platform, is_partitioned)


def allow_export(jaxpr: Jaxpr, prefix: str) -> None:
    """Let `jax.export` pass the kernels in `jaxpr`. Their names hold a digest of their code."""
    for eqn in jaxpr.eqns:
        if eqn.params.get("target_name", "").startswith(prefix):
            _export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.add(eqn.params["target_name"])
        for inner in jaxprs_in_params(eqn.params):
            allow_export(inner, prefix)


def is_on_mesh(aval: Any) -> bool:
    return isinstance(aval, core.ShapedArray) and not aval.sharding.mesh.empty


def is_partial_sum(aval: Any) -> bool:
    """Tell whether each device holds a term of the value, or it is such a value's cotangent."""
    return is_on_mesh(aval) and bool(aval.sharding.spec.unreduced or aval.sharding.spec.reduced)


def is_offloaded(eqn: JaxprEqn) -> bool:
    """Tell whether its arrays, or by JAX 0.10's `compute_on` its work, are off the device."""
    spaces = {getattr(atom.aval, "memory_space", None) for atom in (*eqn.invars, *eqn.outvars)}
    where = getattr(eqn.ctx, "compute_type", None)
    return jax.memory.Space.Host in spaces or where not in (None, "device")


def off_mesh(aval: Any) -> Any:
    if not is_on_mesh(aval):
        return aval
    nowhere = jax.NamedSharding(mesh_lib.empty_abstract_mesh, jax.P(*[None] * aval.ndim))
    return aval.update(sharding=nowhere, manual_axis_type=core.ManualAxisType())


@contextmanager
def without_mesh() -> Iterator[None]:
    device = mesh_lib.get_abstract_mesh().abstract_device  # Pallas lowers for it
    no_axes = mesh_lib.AbstractMesh((), (), abstract_device=device)
    with jax.sharding.use_abstract_mesh(no_axes), config._check_vma(False):
        yield


def bind_on_mesh(eqn: JaxprEqn, *args: Any) -> list[Any]:
    """Bind as `bind` does, for arguments and results whose types name no mesh."""
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not any(map(is_on_mesh, avals)):
        return bind(eqn, *args)
    with config._check_vma(any(aval.mat.varying for aval in filter(is_on_mesh, avals))):
        results = bind(eqn, *retype(args, avals[: len(args)]))
    return retype(results, [off_mesh(jax.typeof(result)) for result in results])


def retype(values: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    pairs = zip(values, avals, strict=True)
    return [
        _retype_p.bind(x, aval=aval) if is_on_mesh(aval) or is_on_mesh(jax.typeof(x)) else x
        for x, aval in pairs
    ]


def _lower_retype(ctx: mlir.LoweringRuleContext, x: Any, *, aval: Any) -> list[Any]:
    return [mlir.lower_with_sharding_in_types(ctx, x, aval)]


_retype_p = Primitive("retype")
_retype_p.def_abstract_eval(lambda _, *, aval: aval)
mlir.register_lowering(_retype_p, _lower_retype)
