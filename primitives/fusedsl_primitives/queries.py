"""Questions about jaxprs and devices that only JAX's internals can answer."""

from enum import Enum
from functools import partial
from typing import Any

import jax
from jax._src import xla_bridge
from jax._src.interpreters import batching
from jax.extend.core import Jaxpr, Primitive

from fusedsl_primitives.cards import find_card
from fusedsl_primitives.sites import Site, is_on_mesh, site_on


def is_elementwise(primitive: Primitive) -> bool:
    """Tell whether JAX batches `primitive` by its generic rules for elementwise operations.

    A few have rules of their own (`select_n`, `convert_element_type`) and are not recognised.
    """
    rule = batching.fancy_primitive_batchers.get(primitive)
    generic = (batching.vectorized_batcher, batching.broadcast_batcher)
    return isinstance(rule, partial) and rule.func in generic


def is_any_order(reduction_order: Any) -> bool:
    """Tell whether a reduction or a matmul may be regrouped, which JAX 0.12 can forbid."""
    if isinstance(reduction_order, Enum):
        return reduction_order.name == "unordered"
    return reduction_order is None or type(reduction_order).__name__ == "Unordered"


def expected_site(jaxpr: Jaxpr) -> Site:
    """Predict where a fusion will be lowered, as far as its types tell."""
    avals: list[Any] = jaxpr.in_avals
    meshes = {aval.sharding.mesh for aval in avals if is_on_mesh(aval)}
    mesh = max(meshes, key=lambda mesh: (len(mesh.manual_axes), mesh.size), default=None)
    platform = _default_platform()
    site = Site(platform) if mesh is None else site_on(platform, mesh.shape, mesh.manual_axes)
    return site._replace(card=find_card(jax.devices(platform)))


def _default_platform() -> str:
    """Return the platform that `jax.jit` compiles for, by lowering's name: "cuda", not "gpu"."""
    device = jax.default_device.value  # a device, a platform's name or None
    return xla_bridge.canonicalize_platform(
        getattr(device, "platform", device) or jax.default_backend()
    )
