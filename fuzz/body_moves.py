"""The lines that are peculiar to a loop's body, and those that bring its values back to a carry."""

from fuzz.draft import FLOATS, KEY, Value
from fuzz.moves import ARITHMETIC, UPDATES, binary
from fuzz.nesting import NestedDraft, listed

# Without these, most loops would soon hold nothing but infinities and NaN.
_TAMERS = ["jnp.where(abs({0}) < 4, {0}, 0.5)"] * 4
_TAMERS += ["jnp.tanh({})", "jnp.sin({})", "jnp.clip({}, -2, 3)", "{} / 4", "{0} / (1 + abs({0}))"]


def fitted(d: NestedDraft, y: Value, shape: tuple[int, ...], dtype: str) -> Value:
    """Make a value of this type from `y`. The axes whose extents agree stay as they are."""
    places: dict[int, int] = {}
    for axis, extent in enumerate(y.shape):
        if extent in shape[(first := max(places.values(), default=-1) + 1) :]:
            places[axis] = shape.index(extent, first)
    text = _without_axes(d, y, tuple(axis for axis in range(y.ndim) if axis not in places))
    if len(places) < len(shape):
        text = f"lax.broadcast_in_dim({text}, {shape}, {tuple(places.values())})"
    y = y if text == y.name else d.line(text)
    return y if y.dtype == dtype else d.line(f"{y}.astype('{dtype}')")


def _without_axes(d: NestedDraft, y: Value, axes: tuple[int, ...]) -> str:
    if not axes:
        return y.name
    if y.size and d.chance(0.3):
        at = (d.between(0, n - 1) if axis in axes else ":" for axis, n in enumerate(y.shape))
        return f"{y}[{', '.join(map(str, at))}]"
    return f"jnp.{d.one_of('sum', 'max', 'min') if y.size else 'sum'}({y}, {axes})"


def tamed(d: NestedDraft, y: Value) -> Value:
    is_wild = y.dtype in FLOATS and d.chance(0.7 if d.runs > 2 else 0.2)
    return d.line(d.one_of(*_TAMERS).format(y)) if is_wild else y


def merged(d: NestedDraft, carry: Value, y: Value) -> Value:
    """Make a value of the carry's type from `y`, and mostly from the carry too."""
    y = tamed(d, y)
    if carry.ndim and carry.size and d.chance(0.15 if y.shape == carry.shape else 0.4):
        return _updated(d, carry, y)
    is_alike, y = y.shape == carry.shape, fitted(d, y, carry.shape, carry.dtype)
    if is_alike and d.chance(0.4):
        return y
    forms = ["{} ^ {}", "{} | {}"] if carry.dtype == "bool" else ["{} + {}"] * 4 + ARITHMETIC[:5]
    return d.line(d.one_of(*forms).format(carry, y))


def accumulated(d: NestedDraft, total: Value, y: Value) -> Value:
    """Add a sum over the leading axes of `y`, as the gradient of a shared weight does."""
    terms = d.line(f"jnp.sum({y}, {tuple(range(y.ndim - total.ndim))})")
    return d.line(f"{total} {d.one_of('+', '+', '-')} {fitted(d, terms, *total.type)}")


def _updated(d: NestedDraft, x: Value, y: Value) -> Value:
    """Write `y` into an element, a row, a column or a box of `x`, at computed indices."""
    if d.chance(0.3):
        sizes = tuple(d.one_of(n, n, 1, d.between(1, n)) for n in x.shape)
        pairs = zip(sizes, x.shape, strict=True)
        starts = [f"jnp.int32({d.indices((), n) if size < n else 0})" for size, n in pairs]
        box = fitted(d, y, sizes, x.dtype)
        return d.line(f"lax.dynamic_update_slice({x}, {box}, [{', '.join(starts)}])")
    place, rest = _place_in(d, x)
    how, mode = "set" if x.dtype == "bool" else d.one_of(*UPDATES), d.one_of("clip", "drop")
    return d.line(f"{x}.at[{place}].{how}({fitted(d, y, rest, x.dtype)}, mode='{mode}')")


def _place_in(d: NestedDraft, x: Value) -> tuple[str, tuple[int, ...]]:
    """Write computed indices for some axes of `x`. Return them with the shape that is left."""
    axes = d.one_of((0,), (0,), (d.axis(x),), range(x.ndim))
    place = [d.indices((), n).name if a in axes else ":" for a, n in enumerate(x.shape)]
    return ", ".join(place), tuple(n for a, n in enumerate(x.shape) if a not in axes)


def _any_carry(d: NestedDraft) -> Value:
    return d.one_of(*(x for x in d.bodies[-1].carries if x.ndim and x.size and x.dtype != KEY))


def update_carry(d: NestedDraft, y: Value) -> str:
    """Update a carry as if in place, and mostly read its old value afterwards."""
    carry, updated = _any_carry(d), d.bodies[-1].updated
    old = updated.get(carry, carry)
    new = updated[carry] = _updated(d, old, tamed(d, y))
    operation = d.one_of(*ARITHMETIC[:5])
    if d.chance(0.4):  # where it reads the old value depends on the new one
        at = d.line(f"jnp.argmax({new}) % {old.shape[0]}")
        return operation.format(f"{old}[{at}]", f"{new}[{d.indices((), old.shape[0])}]")
    return d.one_of(operation.format(new, old), f"{new}[{_place_in(d, new)[0]}]")


def read_carry(d: NestedDraft, y: Value) -> str:
    carry = _any_carry(d)
    part = d.line(f"{carry}[{_place_in(d, carry)[0]}]")
    return d.one_of(*ARITHMETIC[:5]).format(part, fitted(d, y, part.shape, part.dtype))


def use_counter(d: NestedDraft, x: Value) -> str:
    counter = d.one_of(*(body.counter for body in d.bodies if body.counter))
    if x.ndim and d.chance(0.5):  # a triangle, as in a factorization
        iota = f"lax.broadcasted_iota('int32', {x.shape}, {d.axis(x)})"
        return f"jnp.where({iota} {d.one_of('<', '>', '==')} {counter}, {x}, {d.partner(x)})"
    return f"{x} {d.one_of('+', '*')} {counter}.astype('{x.dtype}')"


def apply_weights(d: NestedDraft, x: Value) -> str:
    """Multiply by a square matrix, as a recurrent layer does."""
    if x.shape[-1] > 17:
        return binary(d, x)
    weights = d.like(x, x.shape[-1:] * 2)
    return f"{x} @ {weights}" + (" / 4" if x.dtype in FLOATS else "")


def factorize(d: NestedDraft, x: Value) -> str:
    """Write the Cholesky factor of a small matrix that is far from singular, or a solve with it."""
    if x.dtype not in ("float32", "float64"):
        return f"{x}.astype('float32')"
    if not (x.ndim and 0 < x.shape[-1] <= 6):
        x = d.like(x, (d.between(1, 5),))
    size, rows = x.shape[-1], d.line(f"jnp.clip({x}, -2, 2).reshape(-1, {x.shape[-1]})[:3]")
    factor = f"jnp.linalg.cholesky({rows}.T @ {rows} + 4 * jnp.eye({size}, dtype='{x.dtype}'))"
    if d.chance(0.3):
        return factor
    options = f"lower=True, trans={d.between(0, 1)}, unit_diagonal={d.chance(0.2)}"
    given = d.like(x, d.one_of((size,), (size, d.between(1, 3))))
    return f"jax.scipy.linalg.solve_triangular({d.line(factor)}, {given}, {options})"


def draw_noise(d: NestedDraft, x: Value) -> Value:
    """Split the body's key, and keep one half for the next step."""
    body = d.bodies[-1]
    [key] = (carry for carry in body.carries if carry.dtype == KEY)
    halves = [d.new_value((), KEY) for _ in "ab"]
    d.lines.append(f"[{listed(halves)}] = jax.random.split({key})")
    body.updated[key], used = halves
    if x.dtype in FLOATS:
        return d.line(f"{x} + jax.random.uniform({used}, {x.shape}, '{x.dtype}')")
    return d.line(f"{x} ^ jax.random.bits({used}, {x.shape}, 'uint32').astype('{x.dtype}')")
