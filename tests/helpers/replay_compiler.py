"""A compiler that only replays its jaxpr, to test the fusion primitive on its own."""

import dataclasses

import jax
import numpy as np
from jax.experimental import compute_on

from fusedsl.frontend.importer import import_jaxpr
from fusedsl.jaxpr.residuals import choose_saved, find_tiled
from fusedsl.jaxpr.sum_exchange import exchange_sums
from fusedsl_primitives import call_fused, fused_calls, replay
from fusedsl_primitives.sites import bind_on_mesh


@dataclasses.dataclass(frozen=True)
class Replayer:
    name: str
    runs: list = dataclasses.field(default_factory=list, compare=False)  # (name, jaxpr, platform)

    def derived(self, step, instead_of=None):
        return dataclasses.replace(self, name=f"{self.name.removesuffix(f'_{instead_of}')}_{step}")

    is_strict = False

    def in_body_of(self, eqn):
        return self

    def within(self, outer):
        return None

    def attempt(self, jaxpr, ours, plain):
        return ours()

    def exchange_sums(self, joint, is_tangent):
        return exchange_sums(joint, is_tangent, lambda x: find_tiled(import_jaxpr(x, "", True)))

    def save_less(self, flat):
        return flat

    def speculate(self, flat):
        return flat, []

    def choose_saved(self, forward, needed):
        return choose_saved(import_jaxpr(forward, self.name, opens_calls=True), needed)

    def left_to_xla(self, jaxpr):
        return ()

    def leave_to_jax(self, eqn):
        pass

    def run(self, jaxpr, site, *args):
        self.runs.append((self.name, jaxpr, site.platform))
        return replay(jaxpr, *args, apply=bind_on_mesh)


def as_fusion(fn, compiler=None):
    """`fn`, on pytrees of arrays, as one fusion."""
    compiler = compiler or Replayer(fn.__name__)

    def call(*args):
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        results = call_fused(traced, compiler, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def fusions_by_name(fn, *args):
    return {call.name: call.eqn for call in fused_calls(jax.make_jaxpr(fn)(*args))}


def normal(*shape, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return jax.numpy.asarray(values)


def assert_trees_close(actual, expected):
    def compare(a, b):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)

    jax.tree.map(compare, actual, expected)


def offloaded(fn):
    """Return `fn`, of one result, as the body of a `compute_on` equation."""
    decorate = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return decorate(fn, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
