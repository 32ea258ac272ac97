"""The lines that a program may have. A move gives an expression, which JAX may then refuse."""

import math
from collections.abc import Callable, Mapping

from fuzz.draft import FLOATS, INTEGERS, NOT_FOR_THIS, RAGGED, Draft, Value, draw_weighted

Move = Callable[[Draft, Value], str]
MOVES: dict[Move, float] = {}  # with its weight


def move(weight: float) -> Callable[[Move], Move]:
    def register(function: Move) -> Move:
        MOVES[function] = weight
        return function

    return register


def try_move(draft: Draft, moves: Mapping[Move, float], x: Value) -> Value | None:
    try:
        return draft.line(draw_weighted(draft.choose, moves)(draft, x))
    except NOT_FOR_THIS:
        return None


_FUNCTIONS = """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erf_inv erfc exp exp exp2
    expm1 floor is_finite log log1p log2 logistic one_minus_square round rsqrt sin sinh sqrt tan
    tanh tanh""".split()  # noqa: SIM905
_UNARY = ["-{}", "lax.abs({})", "lax.sign({})", "lax.square({})", "lax.stop_gradient({})"]
_UNARY += ["jnp.copy({})", "jax.ad_checkpoint.checkpoint_name({}, 'kept')"]
_OF_FLOATS = ["jnp.round({})", "jax.nn.relu({})", "jax.nn.gelu({})", "jax.nn.silu({})"]
_OF_FLOATS += ["jax.nn.softplus({})", "jnp.log(1 + jnp.abs({}))", "jnp.nan_to_num({})"]
_OF_BITS = ["~{}", "~{}", "lax.population_count({})", "lax.clz({})"]
ARITHMETIC = ["{} + {}", "{} - {}", "{} * {}", "jnp.maximum({}, {})", "jnp.minimum({}, {})"] * 2
ARITHMETIC += ["lax.div({}, {})", "lax.rem({}, {})", "{} // {}", "{} % {}"]
_OF_TWO_FLOATS = ["{} / {}", "{} / {}", "{} ** {}", "lax.atan2({}, {})", "lax.nextafter({}, {})"]
_OF_TWO_FLOATS += ["jnp.copysign({}, {})", "jnp.logaddexp({}, {})"]
_OF_TWO_BITS = ["{} & {}", "{} | {}", "{} ^ {}", "lax.shift_left({}, {})"]
_OF_TWO_BITS += ["lax.shift_right_logical({}, {})", "lax.shift_right_arithmetic({}, {})"]
_OF_TWO_BITS += ["lax.mulhi({}, {})"]
_COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]


@move(8)
def unary(d: Draft, x: Value) -> str:
    if x.dtype not in FLOATS:
        return d.one_of(*_UNARY, *_OF_BITS, f"{{}} ** {d.between(0, 5)}").format(x)
    if d.chance(0.6):
        return f"lax.{d.one_of(*_FUNCTIONS)}({x})"
    return d.one_of(*_UNARY, *_OF_FLOATS, f"{{}} ** {d.between(-3, 4)}").format(x)


@move(14)
def binary(d: Draft, x: Value) -> str:
    form = d.one_of(*ARITHMETIC, *(_OF_TWO_FLOATS if x.dtype in FLOATS else _OF_TWO_BITS))
    return form.format(*d.choose.sample([x.name, d.partner(x)], 2))


@move(1)
def _ternary(d: Draft, x: Value) -> str:
    a, b = d.like(x), d.like(x)
    forms = [f"lax.clamp({a}, {x}, {b})", f"jnp.clip({x}, {d.partner(x)}, {d.partner(x)})"]
    forms += [f"lax.select_n(jnp.clip({d.indices(x.shape, 3)}, 0, 2), {x}, {a}, {b})"]
    if x.dtype in FLOATS:
        forms += [f"lax.fmuladd({x}, {a}, {b})", f"lax.polynomial({x}, [{a}, {b}, {a}])"]
    return d.one_of(*forms)


def _position(d: Draft, x: Value, axis: int) -> str:
    """Write arithmetic on an iota, which the compiler turns into indices and guards."""
    dtype = d.dtype(INTEGERS) if d.chance(0.2) else "int32"
    iota = f"lax.broadcasted_iota('{dtype}', {x.shape}, {axis})"
    forms = ["{0}", "{0}", "({0} + {1})", "({0} - {1})", "({0} // {1})", "({0} % {1})"]
    return d.one_of(*forms, "({0} * {1})", "({1} - {0})").format(iota, d.between(1, 9))


def condition(d: Draft, x: Value) -> str:
    if not x.ndim or d.chance(0.45):
        return d.one_of(f"{x} {d.one_of(*_COMPARISONS)} {d.partner(x)}", _mask(d, x))
    axis = d.axis(x)
    bound = d.one_of(_position(d, x, d.axis(x)), d.between(0, min(x.shape[axis], 100)))
    simple = f"{_position(d, x, axis)} {d.one_of(*_COMPARISONS)} {bound}"
    return f"({simple}) {d.one_of('&', '|')} ({condition(d, x)})" if d.chance(0.25) else simple


def _mask(d: Draft, x: Value) -> str:
    return d.input(tuple(1 if d.chance(0.3) else n for n in x.shape), "bool").name


@move(4)
def _where(d: Draft, x: Value) -> str:
    if d.chance(0.15):
        return condition(d, x)
    return "jnp.where({}, {}, {})".format(condition(d, x), *d.choose.sample([x, d.partner(x)], 2))


@move(1)
def _iota(d: Draft, x: Value) -> str:
    return f"{x} {d.one_of('+', '*')} {_position(d, x, d.axis(x))}.astype('{x.dtype}')"


@move(3)
def _cast(d: Draft, x: Value) -> str:
    if d.chance(0.2):
        bits = x.dtype.lstrip("abcdefghijklmnopqrstuvwxyz")
        same_width = [name for name in d.dtypes if name.endswith(bits)]
        return f"lax.bitcast_convert_type({x}, '{d.dtype(same_width)}')"
    return f"{x}.astype('{d.dtype(FLOATS if d.chance(0.4) else None)}')"


@move(2.5)
def _narrow_store_beside_a_reduction(d: Draft, x: Value) -> str:
    """Write a cast beside a reduction, so that each row ends in a partial, narrow store."""
    if x.ndim < 2 or d.chance(0.7):
        row = d.one_of(*(n for n in RAGGED if n <= max(d.largest, RAGGED[0])))
        x = d.like(x, (d.extent(row), row))
    y = d.line(d.one_of(unary, binary)(d, x))
    reduced = d.line(_reduction(d, y, d.one_of((0,), (y.ndim - 1,)), keepdims=True))
    narrow = d.dtype(["bfloat16", "float16"] if y.dtype in FLOATS and d.chance(0.7) else INTEGERS)
    return f"({d.one_of(y, f'{y} - {reduced}')}).astype('{narrow}')"


def _reduction(d: Draft, x: Value, axes: tuple[int, ...], keepdims: bool) -> str:
    names = ["sum", "sum", "max", "min"]
    names += ["mean", "mean", "var"] if x.dtype in FLOATS else ["prod", "any", "all"]
    return f"jnp.{d.one_of(*names)}({x}, {axes}, keepdims={keepdims})"


@move(7)
def reduce(d: Draft, x: Value) -> str:
    if d.chance(0.75):
        return _reduction(d, x, d.axes(x), d.chance(0.5))
    if d.chance(0.45):
        return f"jnp.arg{d.one_of('max', 'min')}({x}, {d.axis(x)}, keepdims={d.chance(0.5)})"
    operations = ["sum", "prod", "max", "min", *([] if x.dtype in FLOATS else ["and", "or", "xor"])]
    operation, axes = d.one_of(*operations), d.axes(x)
    # XLA may use an initial value many times, and where there is nothing to reduce, never.
    if operation in ("max", "min") and math.prod(x.shape[axis] for axis in axes) != 1:
        return f"lax.reduce({x}, {d.literal(x.dtype)}, lax.{operation}, {axes})"
    return f"lax.reduce_{operation}({x}, {axes})"


@move(5)
def normalize(d: Draft, x: Value) -> str:
    reduced = d.line(_reduction(d, x, d.axes(x), keepdims=True))
    if d.chance(0.3):
        reduced = d.line(unary(d, reduced))
    return f"{x} {d.one_of('-', '-', '*', '/' if x.dtype in FLOATS else '+', '==')} {reduced}"


@move(4)
def _chained_reductions(d: Draft, x: Value) -> str:
    """Write two dependent reductions that may take one pass, as in online softmax."""
    if x.dtype not in FLOATS:
        return f"{x}.astype('{d.dtype(FLOATS)}')"
    axes = d.axes(x)
    if d.chance(0.4):
        names = ["softmax", "log_softmax", "logsumexp", "standardize"]
        return f"jax.nn.{d.one_of(*names)}({x}, axis={axes})"
    peak = d.line(f"jnp.{d.one_of('max', 'max', 'min', 'sum', 'mean')}({x}, {axes}, keepdims=True)")
    forms = ["jnp.exp({x} - {p})", "jnp.exp({p} - {x})", "jnp.exp2({x} - {p})", "({x} - {p}) ** 2"]
    forms += ["jnp.exp(({x} - {p}) * {y})", "jnp.exp({x} - {p}) * {y}", "{y} * {p}", "{y} / {p}"]
    forms += [
        "jnp.exp({x} - {p}) * ({x} - {p})",
        "({x} / jnp.abs({x}).max({a}, keepdims=True)) ** 2",
    ]
    terms = d.line(d.one_of(*forms).format(x=x, p=peak, y=d.partner(x), a=axes))
    return f"jnp.sum({terms}, {axes}, keepdims={d.chance(0.7)})"


@move(1.5)
def _cumulative(d: Draft, x: Value) -> str:
    of_floats = ["cumlogsumexp"] * (x.dtype in FLOATS)  # JAX traces it for integers, and then fails
    name = d.one_of("cumsum", "cumsum", "cumprod", "cummax", "cummin", *of_floats)
    return f"lax.{name}({x}, {d.axis(x)}, reverse={d.chance(0.3)})"


@move(3)
def _broadcast(d: Draft, x: Value) -> str:
    place = d.between(0, x.ndim)
    shape = (*x.shape[:place], d.extent(x.size), *x.shape[place:])
    return f"lax.broadcast_in_dim({x}, {shape}, {tuple(a + (a >= place) for a in range(x.ndim))})"


@move(4)
def reshape(d: Draft, x: Value) -> str:
    earlier = [y.shape for y in d.values.values() if y.size == x.size and y.shape != x.shape]
    if earlier and d.chance(0.6):  # there and back, as in a group norm
        return f"{x}.reshape({d.one_of(*earlier)})"
    rest, shape = x.size, []
    for _ in range(d.between(0, 3)):
        shape.append(d.one_of(*(n for n in range(1, 300) if rest % n == 0)))
        rest //= shape[-1]
    shape.insert(d.between(0, len(shape)), rest)
    return f"jnp.squeeze({x})" if 1 in x.shape and d.chance(0.3) else f"{x}.reshape({tuple(shape)})"


@move(4)
def _transpose(d: Draft, x: Value) -> str:
    return f"{x}.transpose({tuple(d.choose.sample(range(x.ndim), x.ndim))})"


@move(2)
def _shift(d: Draft, x: Value) -> str:
    """Move a value, so that it meets neighbours which another iteration or program computes."""
    moved = d.one_of(
        f"jnp.flip({x}, {d.axes(x)})", f"jnp.roll({x}, {d.between(-3, 3)}, {d.axis(x)})"
    )
    return moved if d.chance(0.4) else f"{x} {d.one_of('+', '*', '-')} {d.line(moved)}"


def _two_slices(d: Draft, x: Value) -> tuple[str, str]:
    """Draw two slices of equal shape, which may be strided, reversed and overlapping."""
    places: tuple[list[str], list[str]] = [], []
    for extent in x.shape:
        step = d.one_of(1, 1, 1, 1, 2, 3, -1, -2)
        most = -(-extent // abs(step))
        reach = (d.one_of(most, max(most - 2, 1), d.between(1, most)) - 1) * abs(step) + 1
        for place in places:
            start = d.between(0, extent - reach)
            ends = (start, start + reach) if step > 0 else (start + reach - 1, start - 1)
            place.append(f"{ends[0]}:{ends[1] if ends[1] >= 0 else ''}:{step}".removesuffix(":1"))
    return ", ".join(places[0]) or "...", ", ".join(places[1]) or "..."


@move(3)
def _slice(d: Draft, x: Value) -> str:
    first, second = _two_slices(d, x)
    axis = d.axis(x)
    return d.one_of(
        f"{x}[{first}]",
        f"{x}[{first}] {d.one_of('+', '*', '-')} {x}[{second}]",
        f"jnp.split({x}, [{d.between(0, x.shape[axis])}], {axis})[{d.between(0, 1)}]",
        f"jnp.unstack({x}, axis={x.shape.index(min(x.shape))})[-1]",
    )


@move(2)
def _pad(d: Draft, x: Value) -> str:
    def widths(extent: int) -> tuple[int, ...]:
        return (*(d.between(-min(extent // 2, 3), 4) for _ in "ab"), d.one_of(0, 0, 0, 1, 2))

    axes = d.axes(x)[-2:]
    if d.chance(0.25):
        ends = [(d.between(0, 3), d.between(0, 3)) if a in axes else (0, 0) for a in range(x.ndim)]
        return f"jnp.pad({x}, {ends}, '{d.one_of('edge', 'wrap', 'reflect')}')"
    config = [widths(n) if axis in axes else (0, 0, 0) for axis, n in enumerate(x.shape)]
    return f"lax.pad({x}, {d.one_of(d.literal(x.dtype), d.like(x, ()))}, {config})"


@move(2.5)
def _join(d: Draft, x: Value) -> str:
    axis = d.axis(x)
    if d.chance(0.25):
        repeats = [d.between(1, 3) if a == axis else 1 for a in range(x.ndim)]
        return d.one_of(f"jnp.tile({x}, {repeats})", f"jnp.repeat({x}, {d.between(1, 3)}, {axis})")
    if d.chance(0.3):
        return f"jnp.stack([{x}, {d.like(x)}], {d.between(0, x.ndim)})"
    extents = (d.one_of(x.shape[axis], d.between(0, 9)) for _ in range(d.between(1, 3)))
    parts = [x, *(d.like(x, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in extents)]
    return f"jnp.concatenate([{', '.join(map(str, d.choose.sample(parts, len(parts))))}], {axis})"


UPDATES = ["set", "set", "set", "add", "add", "subtract", "mul", "min", "max"]


@move(2.5)
def _update(d: Draft, x: Value) -> str:
    place, source = _two_slices(d, x)
    new = d.literal(x.dtype) if d.chance(0.2) else f"{d.like(x)}[{source}]"
    return f"{x}.at[{place}].{d.one_of(*UPDATES)}({new})"


@move(2)
def _dynamic(d: Draft, x: Value) -> str:
    sizes = tuple(d.one_of(n, 1, d.between(1, n)) for n in x.shape)
    starts = [f"list({d.indices((x.ndim,), max(x.shape))})" for _ in "ab"]
    if d.chance(0.4):
        return f"lax.dynamic_slice({x}, {starts[0]}, {sizes})"
    new = d.like(x, sizes)
    if d.chance(0.5):
        new = d.line(unary(d, d.line(f"lax.dynamic_slice({x}, {starts[0]}, {sizes})")))
    return f"lax.dynamic_update_slice({x}, {new}, {d.one_of(*starts)})"


@move(3)
def _gather(d: Draft, x: Value) -> str:
    axis, mode = d.axis(x), d.one_of("clip", "fill")
    extent = x.shape[axis]
    count = d.extent(x.size // max(extent, 1))
    match d.between(0, 4):
        case 0 | 1:
            at = d.indices(d.one_of((count,), (count,), (), (2, count // 2)), extent)
            return f"jnp.take({x}, {at}, {axis}, mode='{d.one_of(mode, 'wrap')}')"
        case 2 | 3:
            at = d.indices((*x.shape[:axis], d.one_of(1, count), *x.shape[axis + 1 :]), extent)
            return f"jnp.take_along_axis({x}, {at}, {axis}, mode='{mode}')"
    ats = [str(d.indices((count,), n)) for n in x.shape[: d.between(1, 2)]]
    return f"{x}.at[{', '.join(ats)}].get(mode='{mode}')"


@move(1.5)
def _scatter(d: Draft, x: Value) -> str:
    how, mode = d.one_of(*UPDATES), d.one_of("clip", "drop")
    if x.ndim < 2 or d.chance(0.3):
        at = d.indices((), x.shape[0])
        return f"{x}.at[{at}].{how}({d.like(x, x.shape[1:])}, mode='{mode}')"
    at, new = d.indices(x.shape[:1], x.shape[1]), d.like(x, (x.shape[0], *x.shape[2:]))
    if d.chance(0.5):
        return f"{x}.at[jnp.arange({x.shape[0]}), {at}].{how}({new}, mode='{mode}')"
    return f"jax.vmap(lambda a, i, b: a.at[i].{how}(b, mode='{mode}'))({x}, {at}, {new})"


@move(2)
def _pool(d: Draft, x: Value) -> str:
    axes, is_float = d.axes(x)[-2:], x.dtype in FLOATS
    if not x.ndim:
        raise ValueError("XLA aborts on the gradient of a window with no axes")
    most = 70 if len(axes) == 1 and d.chance(0.15) else 3
    sizes = tuple(d.between(1, min(n, most)) if a in axes else 1 for a, n in enumerate(x.shape))
    strides = tuple(d.between(1, 3) if axis in axes else 1 for axis in range(x.ndim))
    operation = d.one_of("add", "max", "min")
    first = {"add": "0", "max": "-inf", "min": "inf"}[operation]
    if not is_float and operation != "add":
        first = f"jnp.iinfo('{x.dtype}').{'min' if operation == 'max' else 'max'}"
    dilations = ""
    if d.chance(0.15):
        dilations = f", window_dilation={tuple(d.between(1, 2) for _ in sizes)}"
    combiner = d.one_of("lax.{}", "lax.{}", "lambda a, b: lax.{}(a, b)").format(operation)
    pool = (
        f"lax.reduce_window({{}}, np.array({first}, '{x.dtype}'), {combiner}, {sizes}, "
        f"{strides}, '{d.one_of('SAME', 'VALID')}'{dilations})"
    )
    if is_float and d.chance(0.25):  # its tangent is a primitive of its own, and `jvp` is rare
        return f"jax.jvp(lambda a: {pool.format('a')}, [{x}], [{d.like(x)}])[1]"
    return pool.format(x)


@move(2)
def stencil(d: Draft, x: Value) -> str:
    axes = [axis for axis, extent in enumerate(x.shape) if extent > 2][-2:]
    inner = ["1:-1" if axis in axes else ":" for axis in range(x.ndim)]
    places = [[*inner[:a], side, *inner[a + 1 :]] for a in axes for side in ("2:", ":-2")]
    if not axes:
        return _shift(d, x)

    def smoothed(y: Value) -> str:
        total = " + ".join(f"{y}[{', '.join(place)}]" for place in places)
        return d.one_of(f"{y}.at[{', '.join(inner)}].set({total})", f"jnp.pad({total}, {ends})")

    ends = [(1, 1) if axis in axes else (0, 0) for axis in range(x.ndim)]
    for _ in range(d.between(0, 2)):
        x = d.line(unary(d, d.line(smoothed(x))))
    return smoothed(x)


@move(1)
def _convolve(d: Draft, x: Value) -> str:
    """Write a depthwise convolution, with the channels last."""
    if x.ndim not in (3, 4):
        x = d.line(f"{x}.reshape(1, -1, {math.gcd(x.size, d.one_of(1, 2, 3, 4, 8, 16))})")
    space, channels = x.ndim - 2, x.shape[-1]
    kernel = d.like(x, (*(d.between(1, 3) for _ in range(space)), 1, channels * d.one_of(1, 1, 2)))
    strides, *dilations = ([d.one_of(1, 1, 1, 2) for _ in range(space)] for _ in range(3))
    padding = [(d.between(-1, 2), d.between(0, 2)) for _ in range(space)]
    names = ("NWC", "WIO", "NWC") if space == 1 else ("NHWC", "HWIO", "NHWC")
    arguments = ", ".join(map(str, [x, kernel, strides, padding, *dilations, names, channels]))
    return f"lax.conv_general_dilated({arguments})"


@move(4)
def _matmul(d: Draft, x: Value) -> str:
    order = d.choose.sample(range(x.ndim), x.ndim)
    summed = order[: d.one_of(1, 1, 1, 1, 2, 0)]
    batch = order[len(summed) :][: d.one_of(0, 0, 1, 2)]
    letters = ["abcdef"[axis] for axis in range(x.ndim)]
    extents = dict(zip(letters, x.shape, strict=True))
    shared = [letters[axis] for axis in (*summed, *batch)]
    kept = [letter for axis, letter in enumerate(letters) if axis not in summed]
    extents["z"] = d.extent(
        max(math.prod(map(extents.__getitem__, part)) for part in (shared, kept))
    )
    own = ["z"] if d.chance(0.85) else []
    other = d.choose.sample([*shared, *own], len(shared) + len(own))
    y = d.like(x, tuple(extents[letter] for letter in other))
    options = d.one_of("", "", ", precision='highest'")
    if x.dtype in ("bfloat16", "float16") and d.chance(0.5):
        options += ", preferred_element_type='float32'"
    formula = f"{''.join(letters)},{''.join(other)}->{''.join([*kept, *own])}"
    return f"jnp.einsum('{formula}', {x}, {y}{options})"


@move(1.5)
def _chained_matmuls(d: Draft, x: Value) -> str:
    """Write a large matmul, or all pairwise distances, and reduce again as in attention."""
    if x.dtype not in FLOATS:
        return f"{x}.astype('{d.dtype(FLOATS)}')"
    batch = x.shape[:1] if x.ndim > 1 and x.shape[0] <= 4 else ()
    side = math.isqrt(4 * d.largest // max(math.prod(batch), 1))
    rows, keys = (d.one_of(side, side // 8 * 8, d.between(1, side)) for _ in "ab")
    depth = d.one_of(1, 3, 4, 8, 16, 20, 32)
    q, k = (d.like(x, (*batch, n, depth)) for n in (rows, keys))
    distances = f"-(({q}[..., None, :] - {k}[..., None, :, :]) ** 2).sum(-1)"
    is_distance = depth <= 8 and d.chance(0.6)
    scores = d.line(distances if is_distance else f"{q} @ {k}.mT / {d.one_of(1, 3, 4, 4)}")
    for step in d.choose.sample([unary, binary], d.one_of(0, 0, 1)):
        scores = d.line(step(d, scores))
    if d.chance(0.6):
        scores = d.line(f"jnp.where({condition(d, scores)}, {scores}, {d.one_of('-inf', -1e4)})")
    if d.chance(0.25):
        return reduce(d, scores)
    if d.chance(0.25):  # the fusion gets a backward pass that JAX has transposed already
        attend, v = "lambda q, k, v: jax.nn.softmax(q @ k.mT / 4) @ v", d.like(x, k.shape)
        return f"jax.vjp({attend}, {q}, {k}, {v})[1]({d.like(x, q.shape)})[{d.between(0, 1)}]"
    weights = d.line(d.one_of(*["jax.nn.softmax({})"] * 4, "jax.nn.relu({})").format(scores))
    return f"{weights} @ {d.like(x, (*batch, keys, d.one_of(depth, 5, 16)))}"


@move(1)
def _random(d: Draft, x: Value) -> str:
    key = d.one_of("jax.random.key({})", "jax.random.PRNGKey({})").format(d.input((), "int32"))
    key = d.one_of("{}", "jax.random.fold_in({}, 7)", "jax.random.split({}, 3)[1]").format(key)
    if x.dtype in FLOATS and d.chance(0.6):
        return f"{x} + jax.random.{d.one_of('uniform', 'normal')}({key}, {x.shape}, '{x.dtype}')"
    bits = f"jax.random.bits({key}, {x.shape}, '{d.dtype(INTEGERS[1::2])}').astype('{x.dtype}')"
    return d.one_of(f"{x} * jax.random.bernoulli({key}, 0.7, {x.shape})", f"{x} + {bits}")
