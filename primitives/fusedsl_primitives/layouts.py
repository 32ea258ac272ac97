"""Which device holds which shard, told by factors: sets of axes that must be cut alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src.lib import xla_client

Factors = tuple[int | None, ...]  # one for each axis of an array; None for an axis that stays whole
Places = tuple[int, ...]  # for each device, the number of its shard along an axis

DEVICE_AXIS = "fusedsl_device"


@dataclass(frozen=True)
class Layout:
    devices: int
    cuts: tuple[tuple[int, Places], ...] = ()  # by factor

    def count(self, factor: int | None) -> int:
        return max(self._places(factor)) + 1

    def shard_shape(self, shape: Sequence[int], factors: Factors) -> tuple[int, ...]:
        return tuple(n // self.count(factor) for n, factor in zip(shape, factors, strict=True))

    def index(self, factors: Factors) -> jax.Array:
        """The row-major number of this device's shard."""
        return jax.numpy.asarray(self._numbers(factors), np.int32)[lax.axis_index(DEVICE_AXIS)]

    def sum(self, x: jax.Array, over: Factors, kept: Factors) -> jax.Array:
        """Add the shards along `over`, each once, of an array that is also cut along `kept`."""
        copies: Counter[tuple[int, int]] = Counter()
        groups = defaultdict(list)
        for device, shard in enumerate(zip(self._numbers(kept), self._numbers(over), strict=True)):
            groups[shard[0], copies[shard]].append(device)
            copies[shard] += 1
        return lax.psum(x, DEVICE_AXIS, axis_index_groups=list(groups.values()))

    def tiles(self, factors: Factors) -> bool:
        """Whether every shard of such an array is on some device, and on equally many."""
        held = Counter(self._numbers(factors))
        return len(held) == math.prod(map(self.count, factors)) and len(set(held.values())) == 1

    def sharding(self, factors: Factors) -> Any:
        counts = [self.count(factor) for factor in factors]
        if math.prod(counts) == 1:
            return xla_client.HloSharding.replicate()
        copies = self.devices // math.prod(counts)
        proto = xla_client.OpSharding()
        proto.type = xla_client.OpSharding.Type.OTHER
        proto.tile_assignment_dimensions = [*counts, copies] if copies > 1 else counts
        proto.replicate_on_last_tile_dim = copies > 1
        proto.tile_assignment_devices = np.argsort(self._numbers(factors), kind="stable").tolist()
        return xla_client.HloSharding.from_proto(proto)

    def _places(self, factor: int | None) -> Places:
        return next((places for f, places in self.cuts if f == factor), (0,) * self.devices)

    def _numbers(self, factors: Factors) -> list[int]:
        numbers = np.zeros(self.devices, int)
        for factor in factors:
            numbers = numbers * self.count(factor) + self._places(factor)
        return numbers.tolist()


def choose_layout(
    devices: int, wishes: Iterable[tuple[Sequence[int], Factors, Any]], arrays: Iterable[Factors]
) -> Layout:
    """Keep as many of the wished shardings as all `arrays` allow, the largest array's first."""
    layout = Layout(devices)
    for shape, factors, sharding in sorted(wishes, key=lambda wish: -math.prod(wish[0])):
        for extent, factor, places in zip(shape, factors, _places_in(sharding), strict=False):
            if factor is None or layout.count(factor) > 1 or not any(places):
                continue
            wider = Layout(devices, (*layout.cuts, (factor, places)))
            if extent % wider.count(factor) == 0 and all(map(wider.tiles, arrays)):
                layout = wider
    return layout


def _places_in(sharding: Any) -> list[Places]:
    """For each axis of a tiled array. Axes of copies come last."""
    if sharding.is_replicated() or sharding.is_maximal():
        return []
    slots = np.argsort(sharding.tile_assignment_devices())
    axes = np.unravel_index(slots, sharding.tile_assignment_dimensions())
    return [tuple(places.tolist()) for places in axes]
