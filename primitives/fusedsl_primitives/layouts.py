"""Which device holds which shard. As in Shardy, a factor is a set of axes that are cut alike."""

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
ShardIndices = tuple[int, ...]  # for each device, the number of its shard along an axis

DEVICE_AXIS = "fusedsl_device"


@dataclass(frozen=True)
class Layout:
    devices: int
    cuts: tuple[tuple[int, ShardIndices], ...] = ()  # by factor

    def count(self, factor: int | None) -> int:
        return max(self._shard_indices(factor)) + 1

    def shard_shape(self, shape: Sequence[int], factors: Factors) -> tuple[int, ...]:
        return tuple(n // self.count(factor) for n, factor in zip(shape, factors, strict=True))

    def index(self, factors: Factors) -> jax.Array:
        """Return the row-major number of this device's shard."""
        return jax.numpy.asarray(self._shard_ids(factors), np.int32)[lax.axis_index(DEVICE_AXIS)]

    def sum(self, x: jax.Array, over: Factors, kept: Factors) -> jax.Array:
        """Add the shards along `over`, each once, of an array that is also cut along `kept`."""
        copies: Counter[tuple[int, int]] = Counter()
        groups = defaultdict(list)
        shards = zip(self._shard_ids(kept), self._shard_ids(over), strict=True)
        for device, shard in enumerate(shards):
            groups[shard[0], copies[shard]].append(device)
            copies[shard] += 1
        return lax.psum(x, DEVICE_AXIS, axis_index_groups=list(groups.values()))

    def tiles(self, factors: Factors) -> bool:
        """Tell whether every shard of such an array is on some device, and all on equally many."""
        copies = Counter(self._shard_ids(factors))
        return len(copies) == math.prod(map(self.count, factors)) and len(set(copies.values())) == 1

    def sharding(self, factors: Factors) -> Any:
        counts = [self.count(factor) for factor in factors]
        if math.prod(counts) == 1:
            return xla_client.HloSharding.replicate()
        copies = self.devices // math.prod(counts)
        proto = xla_client.OpSharding()
        proto.type = xla_client.OpSharding.Type.OTHER
        proto.tile_assignment_dimensions = [*counts, copies] if copies > 1 else counts
        proto.replicate_on_last_tile_dim = copies > 1
        proto.tile_assignment_devices = np.argsort(self._shard_ids(factors), kind="stable").tolist()
        return xla_client.HloSharding.from_proto(proto)

    def _shard_indices(self, factor: int | None) -> ShardIndices:
        return next((shards for f, shards in self.cuts if f == factor), (0,) * self.devices)

    def _shard_ids(self, factors: Factors) -> list[int]:
        numbers = np.zeros(self.devices, int)
        for factor in factors:
            numbers = numbers * self.count(factor) + self._shard_indices(factor)
        return numbers.tolist()


def choose_layout(
    devices: int, wishes: Iterable[tuple[Sequence[int], Factors, Any]], arrays: Iterable[Factors]
) -> Layout:
    """Keep as many of the wished shardings as all `arrays` allow, the largest array's first."""
    layout = Layout(devices)
    for shape, factors, sharding in sorted(wishes, key=lambda wish: -math.prod(wish[0])):
        for extent, factor, shards in zip(shape, factors, _shards_in(sharding), strict=False):
            if factor is None or layout.count(factor) > 1 or not any(shards):
                continue
            wider = Layout(devices, (*layout.cuts, (factor, shards)))
            if extent % wider.count(factor) == 0 and all(map(wider.tiles, arrays)):
                layout = wider
    return layout


def _shards_in(sharding: Any) -> list[ShardIndices]:
    """Return each device's shard along each axis of a sharding. Axes of replicas come last."""
    if sharding.is_replicated() or sharding.is_maximal():
        return []
    slots = np.argsort(sharding.tile_assignment_devices())
    axes = np.unravel_index(slots, sharding.tile_assignment_dimensions())
    return [tuple(shards.tolist()) for shards in axes]
