"""The lines that XLA runs: in a program that is not strict, or outside the fused function."""

from fuzz.draft import Draft, Value
from fuzz.moves import ARITHMETIC, Move, reshape, unary


def _overlapping_update(d: Draft, x: Value, name: str | None = None) -> str:
    """Update a box from elements that overlap it, as XLA's in-place fault needs."""
    axis = max(range(x.ndim), key=lambda axis: (x.shape[axis] > 2, d.choose.random() - axis))
    name, extent = name or x.name, x.shape[axis]
    step = d.between(1, min(extent - 1, 3))
    size = d.one_of(extent - step, extent - step, d.between(1, extent - step))
    target, source = (f"{':, ' * axis}{start}:{start + size}" for start in (step, 0))
    box = d.one_of("{}", "-{}", "{0} + {0}").format(f"{name}[{source}]")
    return f"{name}.at[{target}].{d.one_of('set', 'set', 'set', 'add')}({box})"


def _any_reshape(d: Draft, x: Value) -> str:
    """Write a reshape, or an operation of which XLA makes one."""
    if d.chance(0.5):
        return reshape(d, x)
    place = d.between(0, x.ndim)
    y = d.like(x, (*x.shape[:place], 1, *x.shape[place:]))
    y = d.line(unary(d, y)) if d.chance(0.5) else y
    return f"jnp.{d.one_of('sum', 'max')}({y}, {place})"


def _small_like(d: Draft, x: Value) -> Value:
    """Return an array whose updates default options leave to XLA."""
    return d.like(x, (d.between(3, 50), d.between(1, 4)))


def _update_beside_a_reshape(d: Draft, x: Value) -> str:
    x = _small_like(d, x) if d.chance(0.7) else x
    first, second = d.choose.sample([_any_reshape, _overlapping_update], 2)
    return second(d, d.line(first(d, x)))


def _loop(d: Draft, x: Value) -> str:
    """Write a loop with two carries, each of which reads the other."""
    y, count = d.like(x), d.between(0, 5)
    first, second = (d.one_of(*ARITHMETIC[:5]) for _ in "ab")
    other = d.one_of("c[1]", "c[1]", "jnp.flip(c[1])", "jnp.roll(c[0], 1)")
    body = f"({first.format('c[0]', other)}, {second.format('c[0]', d.partner(x))})"
    return f"lax.fori_loop(0, {count}, lambda _, c: {body}, ({x}, {y}))[{d.between(0, 1)}]"


def _loop_that_saves(d: Draft, x: Value) -> str:
    """Write a loop whose gradient chooses among several residuals, and compares some of them."""
    body = "c"
    for _ in range(d.between(2, 4)):
        other = d.one_of("c", "c", d.partner(x), d.like(x))
        step = d.one_of("{} * {}", "jnp.maximum({}, {})", "jnp.tanh({}) + {}", "abs({} - {})")
        body = f"({step.format(body, other)})"
    if d.chance(0.3):
        body = f"lax.fori_loop(0, 2, lambda _, c: {body}, c)"
    return f"lax.fori_loop(0, {d.between(1, 3)}, lambda _, c: {body}, {x})"


def _loop_with_an_update(d: Draft, x: Value) -> str:
    """Write a loop that is unrolled for its large carry, while XLA updates the small one."""
    small = d.line(_any_reshape(d, _small_like(d, x)))
    large = d.input((d.one_of(8200, 16_384),), "float32")
    body = f"(jnp.tanh(c[0]), {_overlapping_update(d, small, 'c[1]')})"
    loop = f"lax.fori_loop(0, {d.between(1, 4)}, lambda _, c: {body}, ({large}, {small}))"
    return f"(lambda c: jnp.where(c[0].max() < 2, c[1], jnp.flip(c[1])))({loop})"


def _slice_of_a_slice(d: Draft, x: Value) -> str:
    """Write two dynamic slices, which XLA merges. A gather or scatter of one index becomes one."""
    x = _small_like(d, x) if d.chance(0.7) else x
    start, size = d.indices((), x.shape[0]), d.between(1, x.shape[0])
    part, at = d.line(f"lax.dynamic_slice_in_dim({x}, {start}, {size})"), d.indices((), size)
    return d.one_of(
        f"lax.dynamic_slice_in_dim({part}, {at}, {d.between(1, size)})",
        f"jnp.take({part}, {at}, 0, mode='{d.one_of('clip', 'fill')}')",
        f"{part}.at[{at}].{d.one_of('set', 'add')}({d.like(x, x.shape[1:])})",
    )


def _without_kernel(d: Draft, x: Value) -> str:
    at = d.indices(x.shape[:1], x.shape[0])
    return d.one_of(f"jnp.sort({x}, {d.axis(x)})", f"{x}.at[{at}].max({d.like(x)})")


def _double(d: Draft, x: Value) -> str:
    return f"{x} + {x}"


# For programs that are not strict.
MOVES_FOR_XLA: dict[Move, float] = {
    _loop: 6,
    _loop_that_saves: 6,
    _loop_with_an_update: 3,
    _overlapping_update: 3,
    _slice_of_a_slice: 4,
    _update_beside_a_reshape: 12,
    _without_kernel: 6,
}
# For the line before the fused call and the one after. XLA gets each right when it stands alone.
MOVES_OF_THE_CALLER: dict[Move, float] = {_overlapping_update: 6, reshape: 2, _double: 2}
