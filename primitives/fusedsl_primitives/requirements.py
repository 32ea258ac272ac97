"""The private and experimental names of JAX's that fusedsl reads.

Many are read only when a gradient, a Ref or a mesh calls for them. So all are looked for at import,
while it is not too late to do without. A test compares this table with the source.
"""

import importlib

NAMES = {
    "jax._src.ad_util": "zeros_like_aval",
    "jax._src.checkify": "checkify_jaxpr error_checks",
    "jax._src.config": "_check_vma eager_constant_folding",
    "jax._src.core": (
        "AbstractToken InternalMutableArrayEffect ManualAxisType ShapedArray eval_trace "
        "extend_axis_env_nd trace_ctx unmapped_leading_aval"
    ),
    "jax._src.custom_partitioning_sharding_rule": (
        "ArrayMapping SdyShardingRule sdy_sharding_rule_to_mlir"
    ),
    "jax._src.dispatch": "apply_primitive",
    "jax._src.effects": "JaxprInputEffect",
    "jax._src.export._export": "_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE",
    "jax._src.interpreters.ad": (
        "GradAccum JVPTracer LinearizeTrace LinearizeTracer ValAccum Zero backward_pass3 "
        "fallback_linearize_rule fancy_transposes primitive_jvps primitive_linearizations"
    ),
    "jax._src.interpreters.batching": (
        "AxisData BatchTrace batch_jaxpr2 broadcast_batcher fancy_primitive_batchers "
        "vectorized_batcher"
    ),
    "jax._src.interpreters.mlir": (
        "LoweringRuleContext ModuleContext _lowerings _platform_specific_lowerings "
        "aval_to_ir_type build_mlir_module_helper custom_call lower_fun lower_per_platform "
        "lower_with_sharding_in_types merge_mlir_modules module_to_bytecode register_lowering"
    ),
    "jax._src.interpreters.partial_eval": (
        "DynamicJaxprTrace JaxprTrace custom_partial_eval_rules dce_jaxpr dce_rules has_effects "
        "lower_jaxpr2 make_jaxpr_effects partial_eval_jaxpr_custom "
        "partial_eval_jaxpr_custom_rules partial_eval_jaxpr_nounits raise_lo_outs"
    ),
    "jax._src.lax.lax": "_reduce_lower",
    "jax._src.lax.slicing": "_scatter_lower",
    "jax._src.lax.windowed_reductions": "_generic_reduce_window_lower",
    "jax._src.lib.jax_mlir_ext": "inlined_func_call",
    "jax._src.lib.mlir.dialects.func": "FuncOp return_",
    "jax._src.lib.mlir.ir": "FunctionType InsertionPoint Location Module Type TypeAttr WalkResult",
    "jax._src.lib.xla_client": "HloSharding OpSharding Traceback register_custom_call_partitioner",
    "jax._src.mesh": "AbstractMesh empty_abstract_mesh get_abstract_mesh",
    "jax._src.sharding_impls": "SPMDAxisContext ShardingContext",
    "jax._src.source_info_util": (
        "current current_name_stack is_user_filename raw_frame_to_frame register_exclusion "
        "user_context user_frames"
    ),
    "jax._src.state.discharge": "discharge_state",
    "jax._src.state.types": "AbstractRef AccumEffect WriteEffect",
    "jax._src.traceback_util": "api_boundary register_exclusion",
    "jax._src.util": "cache",
    "jax._src.xla_bridge": "canonicalize_platform register_plugin_callbacks",
    "jax.experimental.jet": "jet jet_rules",
    "jax.extend.core": "Jaxpr JaxprEqn Literal Var jaxprs_in_params",
    "jax.extend.core.primitives": "while_p",
}


def check_names() -> None:
    """Raise ImportError for the first of `NAMES` that the installed JAX lacks."""
    for path, names in NAMES.items():
        package, _, last = path.rpartition(".")
        # Some are no submodules of their packages, which only hold them as attributes.
        module = getattr(importlib.import_module(package), last, None)
        module = module or importlib.import_module(path)
        for name in names.split():
            if not hasattr(module, name):
                raise ImportError(f"{path} has no {name}")
