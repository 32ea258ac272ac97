"""The JAX primitive behind `fuse`, and all that depends on JAX's internals or its version.

Importing it succeeds under any JAX. Under one that lacks what it needs, `UNSUPPORTED_JAX` says why,
and only the functions of `stand_ins` can be had.
"""

from typing import TYPE_CHECKING, Any

import jax

from fusedsl_primitives.requirements import check_names

UNSUPPORTED_JAX: str | None = None

try:
    check_names()

    from fusedsl_primitives import (  # noqa: F401  (their rules)
        batching,
        checkpoint,
        differentiation,
        lowering,
        transposition,
    )
    from fusedsl_primitives.afterwards import called_later, count_while_loops
    from fusedsl_primitives.batched_loops import batched_while
    from fusedsl_primitives.bodies import branch_for_kernels, flat_bodies
    from fusedsl_primitives.cards import Card, find_card
    from fusedsl_primitives.control_flow import (
        has_bodies,
        is_second_run,
        is_structural,
        unfused_within,
    )
    from fusedsl_primitives.donation import overwrites_within, taken_over
    from fusedsl_primitives.fences import binder_for, fence
    from fusedsl_primitives.fingerprints import fingerprint
    from fusedsl_primitives.inlining import called_jaxpr, flatten, is_strict
    from fusedsl_primitives.jaxprs import bind, bytes_of, dependents, open_jaxpr, replay, variables
    from fusedsl_primitives.layouts import Factors, Layout
    from fusedsl_primitives.locations import (
        caller_location,
        hide_from_tracebacks,
        user_location,
        with_short_traceback,
    )
    from fusedsl_primitives.modules import Module
    from fusedsl_primitives.partitioning import Partitionable
    from fusedsl_primitives.primitive import Compiler, call_fused, fusion_p, jaxpr_to_compile
    from fusedsl_primitives.queries import expected_site, is_any_order, is_elementwise
    from fusedsl_primitives.references import left_beside_refs
    from fusedsl_primitives.repeats import is_rematerialized, is_repeated_by_choice
    from fusedsl_primitives.replacing import Replacement, with_replaced
    from fusedsl_primitives.resaving import save_less
    from fusedsl_primitives.settings import plain_settings
    from fusedsl_primitives.sites import Site, is_offloaded, is_partial_sum
    from fusedsl_primitives.slices import as_whole_array
    from fusedsl_primitives.speculation import speculate
    from fusedsl_primitives.tracing import (
        cached_by_jaxpr,
        is_staging,
        is_transformed,
        static_arguments,
        transparent_jit,
    )
    from fusedsl_primitives.tracking import (
        FusedCall,
        Origin,
        expected_overwrites,
        fused_calls,
        with_donation,
    )
    from fusedsl_primitives.unrolling import (
        Loop,
        carries_of,
        loop_around_bodies,
        loop_body,
        two_steps_at_a_time,
        type_key,
    )
    from fusedsl_primitives.xla_cpu import XLA_CPU
except Exception as error:  # a changed signature or table raises as much as a missing name
    UNSUPPORTED_JAX = f"fusedsl cannot work with jax {jax.__version__} ({error!r})"
    from fusedsl_primitives.stand_ins import (
        caller_location,
        hide_from_tracebacks,
        is_staging,
        is_transformed,
        plain_settings,
        static_arguments,
        transparent_jit,
        with_short_traceback,
    )

    if not TYPE_CHECKING:  # or the type checker would accept any name

        def __getattr__(name: str) -> Any:
            raise ImportError(UNSUPPORTED_JAX) if name in __all__ else AttributeError(name)


__all__ = [
    "UNSUPPORTED_JAX",
    "XLA_CPU",
    "Card",
    "Compiler",
    "Factors",
    "FusedCall",
    "Layout",
    "Loop",
    "Module",
    "Origin",
    "Partitionable",
    "Replacement",
    "Site",
    "as_whole_array",
    "batched_while",
    "bind",
    "binder_for",
    "branch_for_kernels",
    "bytes_of",
    "cached_by_jaxpr",
    "call_fused",
    "called_jaxpr",
    "called_later",
    "caller_location",
    "carries_of",
    "count_while_loops",
    "dependents",
    "expected_overwrites",
    "expected_site",
    "fence",
    "find_card",
    "fingerprint",
    "flat_bodies",
    "flatten",
    "fused_calls",
    "fusion_p",
    "has_bodies",
    "hide_from_tracebacks",
    "is_any_order",
    "is_elementwise",
    "is_offloaded",
    "is_partial_sum",
    "is_rematerialized",
    "is_repeated_by_choice",
    "is_second_run",
    "is_staging",
    "is_strict",
    "is_structural",
    "is_transformed",
    "jaxpr_to_compile",
    "left_beside_refs",
    "loop_around_bodies",
    "loop_body",
    "open_jaxpr",
    "overwrites_within",
    "plain_settings",
    "replay",
    "save_less",
    "speculate",
    "static_arguments",
    "taken_over",
    "transparent_jit",
    "two_steps_at_a_time",
    "type_key",
    "unfused_within",
    "user_location",
    "variables",
    "with_donation",
    "with_replaced",
    "with_short_traceback",
]
