"""Replays on one domain the splits, merges and swizzles of another."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from fusedsl.ir.domain import IterDomain, Merge, Split, TensorDomain
from fusedsl.ir.fusion import ScheduleStep

Matches = Mapping[IterDomain, IterDomain]  # from axes of the model to those of the follower


def follow(model: TensorDomain, follower: TensorDomain, matches: Matches) -> Iterator[ScheduleStep]:
    """Transform `follower` like `model` as far as their axes match, and yield each step."""
    same = dict(matches)

    def reorder(leaf: list[IterDomain]) -> Iterator[ScheduleStep]:
        if leaf != follower.leaf:
            yield "reorder", tuple(map(follower.leaf.index, leaf))
            follower.leaf = leaf

    for transform in model.transforms:
        own = [same[axis] for axis in transform.sources if axis in same]
        if len(own) < len(transform.sources) or len({axis.is_reduction for axis in own}) > 1:
            continue
        others = [axis for axis in follower.leaf if axis not in own]
        place = min(map(follower.leaf.index, own))
        yield from reorder([*others[:place], *own, *others[place:]])
        if isinstance(transform, Split):
            follower.split(place, transform.factor, transform.is_inner)
            yield "split", place, transform.factor, transform.is_inner
        elif isinstance(transform, Merge):
            follower.merge(place)
            yield "merge", place
        else:
            follower.swizzle(place, transform.kind)
            yield "swizzle", place, transform.kind
        same.update(zip(transform.results, follower.leaf[place:], strict=False))

    matched = {same[axis]: axis.parallel_type for axis in model.leaf if axis in same}
    loops = [axis for axis, kind in matched.items() if not kind.is_in_tile]
    unmatched = [axis for axis in follower.leaf if axis not in matched]
    yield from reorder([*loops, *unmatched, *(axis for axis in matched if axis not in loops)])
    for place, axis in enumerate(follower.leaf):
        if matched.get(axis, axis.parallel_type) is not axis.parallel_type:
            axis.parallel_type = matched[axis]
            yield "parallelize", place, axis.parallel_type.value


def resize_domain(domain: TensorDomain, sizes: Sequence[int]) -> TensorDomain:
    """Return the loops of `domain` over a box of another size."""
    pairs = zip(domain.logical, sizes, strict=True)
    return _replay_on(domain, {a: IterDomain(a.fusion, n, a.is_reduction) for a, n in pairs})


def _replay_on(model: TensorDomain, matches: Matches) -> TensorDomain:
    new = TensorDomain(list(matches.values()))
    list(follow(model, new, matches))
    return new


def factor_domain(
    domain: TensorDomain, chosen: Collection[IterDomain]
) -> tuple[TensorDomain, TensorDomain]:
    """Return the domains of a reduction over the `chosen` loops, and of one over its results.

    Each has the axes that the original keeps, and then reduced loops of the original, in order.
    """
    kept = [axis for axis in domain.logical if not axis.is_reduction]
    reduced = [axis for axis in domain.leaf if axis.is_reduction]

    def over(loops: list[IterDomain], reducing: Collection[IterDomain]) -> TensorDomain:
        axes = {a: IterDomain(a.fusion, a.extent, a in reducing) for a in [*kept, *loops]}
        return _replay_on(domain, axes)

    rest = [axis for axis in reduced if axis not in chosen]
    return over(reduced, chosen), over(rest, rest)
