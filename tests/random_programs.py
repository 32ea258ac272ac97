"""Seeded programs of elementwise operations, views and reductions, with several results.

Integer programs wrap around, so any order of evaluation gives the same bits. Float programs keep
every value positive and never subtract, so each operation adds only a rounding to the error.
"""

import math
import random as python_random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from checking import random, shaped

EXTENTS = [1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 31, 32, 33, 64, 67, 96, 130, 257, 1000, 2051, 4096]


def variance(x, axis, keepdims):
    return 1 + jnp.var(jnp.tanh(x), axis, keepdims=keepdims)


def scramble(x):  # costly enough to be kept instead of recomputed
    return lax.rem(x, jnp.int32(1009)) * 31 + x


def shift(x):
    return x >> 3


def lesser_or_sum(x, y):
    return jnp.where(x < y, x, x + y)


def soften(x):
    return 1 + jnp.tanh(x)


def ratio(x, y):
    return x / (1 + y)


OPERATIONS = {  # unary, binary, reducing
    "int32": (
        [jnp.negative, jnp.invert, shift, scramble],
        [jnp.add, jnp.subtract, jnp.multiply, jnp.bitwise_xor, jnp.maximum, lesser_or_sum],
        [jnp.sum, jnp.sum, jnp.max, jnp.min],
    ),
    "float32": (
        [jnp.sqrt, jnp.log1p, soften],
        [jnp.add, jnp.multiply, jnp.minimum, ratio],
        [jnp.mean, jnp.mean, jnp.max, jnp.min, variance],
    ),
}


@dataclass(frozen=True)
class Step:
    function: object
    operands: tuple[int, ...]  # the numbers of earlier values
    parameters: dict


class RandomProgram:
    """Call it on `self.arguments`. It prints as Python."""

    def __init__(self, seed, dtype, largest=40_000):
        self.choose, self.dtype, self.largest = python_random.Random(seed), dtype, largest
        self.unary, self.binary, self.reducing = OPERATIONS[dtype]
        self.steps, self.shapes, self.inputs = [], [], {}
        self._input(self._first_shape())
        for _ in range(self.choose.randint(3, 10)):
            self.choose.choice(self._moves())(self._some_value())
        used = {operand for step in self.steps if step for operand in step.operands}
        values = range(len(self.shapes))
        self.outputs = [v for v in values if v not in used or self.choose.random() < 0.1]
        self.arguments = list(self.inputs.values())

    def __call__(self, *args):
        values = dict(zip(self.inputs, args, strict=True))
        for number, step in enumerate(self.steps):
            if step:
                values[number] = step.function(*map(values.get, step.operands), **step.parameters)
        return [values[number] for number in self.outputs]

    def __repr__(self):
        lines = []
        for number, (step, shape) in enumerate(zip(self.steps, self.shapes, strict=True)):
            text = f"input({self.dtype})"
            if step:
                given = [f"v{v}" for v in step.operands]
                given += [f"{name}={value}" for name, value in step.parameters.items()]
                text = f"{step.function.__name__}({', '.join(given)})"
            lines.append(f"v{number} = {text}  # {shape}")
        return "\n".join([*lines, f"return {', '.join(f'v{v}' for v in self.outputs)}"])

    def _moves(self):
        moves = [self._map, self._combine, self._combine, self._reduce, self._normalize]
        return [
            *moves,
            self._normalize,
            self._broadcast,
            self._reshape,
            self._transpose,
            self._shift,
        ]

    def _first_shape(self):
        while True:
            shape = tuple(self.choose.choices(EXTENTS, k=self.choose.choice([1, 2, 2, 3, 3, 4])))
            if self.largest // 200 <= math.prod(shape) <= self.largest:
                return shape

    def _some_value(self):
        """Mostly a recent one, so that chains grow long."""
        return max(0, len(self.shapes) - 1 - int(self.choose.expovariate(0.5)))

    def _some_axes(self, value):
        return tuple(a for a in range(len(self.shapes[value])) if self.choose.random() < 0.55)

    def _input(self, shape):
        values = random(shape, self.dtype, seed=len(self.shapes))
        is_float = self.dtype == "float32"
        self.inputs[len(self.shapes)] = np.abs(values) + np.float32(0.5) if is_float else values
        self.steps.append(None)
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def _add(self, function, *operands, **parameters):
        given = [shaped(self.shapes[operand], self.dtype) for operand in operands]
        self.shapes.append(jax.eval_shape(lambda *x: function(*x, **parameters), *given).shape)
        self.steps.append(Step(function, operands, parameters))
        return len(self.shapes) - 1

    def _map(self, x):
        self._add(self.choose.choice(self.unary), x)

    def _combine(self, x):
        """With an earlier value that broadcasts against it, or with a new input."""
        partners = [y for y in range(len(self.shapes)) if y != x and self._broadcasts(x, y)]
        if partners and self.choose.random() < 0.75:
            y = self.choose.choice(partners)
        else:
            units = self._some_axes(x)
            y = self._input(tuple(1 if a in units else n for a, n in enumerate(self.shapes[x])))
        self._add(self.choose.choice(self.binary), x, y)

    def _broadcasts(self, x, y):
        try:
            return math.prod(np.broadcast_shapes(self.shapes[x], self.shapes[y])) <= self.largest
        except ValueError:
            return False

    def _reduce(self, x, keepdims=None):
        keepdims = self.choose.random() < 0.5 if keepdims is None else keepdims
        reduction = self.choose.choice(self.reducing)
        return self._add(reduction, x, axis=self._some_axes(x), keepdims=keepdims)

    def _normalize(self, x):
        self._add(self.choose.choice(self.binary), x, self._reduce(x, keepdims=True))

    def _broadcast(self, x):
        shape = self.shapes[x]
        room = [n for n in EXTENTS if n * math.prod(shape) <= self.largest] or [1]
        place = self.choose.randint(0, len(shape))
        self._add(
            lax.broadcast_in_dim,
            x,
            shape=(*shape[:place], self.choose.choice(room), *shape[place:]),
            broadcast_dimensions=tuple(a + (a >= place) for a in range(len(shape))),
        )

    def _reshape(self, x):
        rest, shape = math.prod(self.shapes[x]), []
        for _ in range(self.choose.randint(0, 3)):
            shape.append(self.choose.choice([n for n in range(1, 300) if rest % n == 0]))
            rest //= shape[-1]
        shape.insert(self.choose.randint(0, len(shape)), rest)
        y = self._add(jnp.reshape, x, shape=tuple(shape))
        if self.choose.random() < 0.5:  # there and back, as in a group norm
            self._normalize(y)
            self._add(jnp.reshape, len(self.shapes) - 1, shape=self.shapes[x])

    def _transpose(self, x):
        ndim = len(self.shapes[x])
        self._add(jnp.transpose, x, axes=tuple(self.choose.sample(range(ndim), ndim)))

    def _shift(self, x):
        """A value then meets its neighbours, which another iteration or program computes."""
        if axes := self._some_axes(x):
            moves = [(jnp.flip, {"axis": axes}), (jnp.roll, {"shift": 1, "axis": axes[-1]})]
            function, parameters = self.choose.choice(moves)
            self._add(self.choose.choice(self.binary), x, self._add(function, x, **parameters))


def sliced(x, place):
    return x[place]


def padded(x, widths):
    return lax.pad(x, jnp.ones((), x.dtype), widths)


def joined(*parts, axis):
    return jnp.concatenate(parts, axis)


def stacked(*parts, axis):
    return jnp.stack(parts, axis)


def updated(x, y, place, source, method):
    return getattr(x.at[place], method)(y[source])


def positions(y, count, extent):
    """Some are out of range. `y` is an input, so that no rounding can move them."""
    numbers = jnp.resize(y.reshape(-1)[:count], count)
    numbers = numbers if y.dtype == jnp.int32 else (numbers * 1024).astype(jnp.int32)
    return (numbers + jnp.arange(count) * 7) % (extent + 4) - 2


def starts_in(x, y):
    return list(positions(y, x.ndim, max(x.shape)))


def dynamically_sliced(x, y, sizes):
    return lax.dynamic_slice(x, starts_in(x, y), sizes)


def dynamically_updated(x, new, y):
    return lax.dynamic_update_slice(x, new, starts_in(x, y))


def gathered(x, y, axis, count, mode):
    return jnp.take(x, positions(y, count, x.shape[axis]), axis, mode=mode, fill_value=1)


def pooled(x, sizes, strides, padding):
    if x.dtype == jnp.int32:
        return lax.reduce_window(x, 0, lax.add, sizes, strides, padding)
    return lax.reduce_window(x, -np.inf, lax.max, sizes, strides, padding)


def smoothed(x, axes):
    """A stencil with a fixed border."""
    inner = tuple(slice(1, -1) if axis in axes else slice(None) for axis in range(x.ndim))
    sides = slice(2, None), slice(None, -2)
    around = [x[(*inner[:axis], side, *inner[axis + 1 :])] for axis in axes for side in sides]
    return x.at[inner].set(sum(around, x[inner]))


def accumulated(x, axis, reverse):
    return (lax.cumsum if x.dtype == jnp.int32 else lax.cummax)(x, axis, reverse)


def winner(x, axis):
    return jnp.argmax(x >> 28, axis, keepdims=True)


class IndexingProgram(RandomProgram):
    """With every kind of view and update among its steps."""

    def _moves(self):
        views = [self._slice, self._pad, self._join, self._tile, self._update, self._dynamic]
        views += [self._gather, self._pool, self._stencil, self._stencil, self._scan]
        return [*super()._moves(), *map(self._with_axes, views)]

    def _with_axes(self, move):
        def moved(x):
            is_small = math.prod(self.shapes[x]) <= self.largest
            return (move if is_small else self._slice)(x) if self.shapes[x] else self._broadcast(x)

        return moved

    def _some_axis(self, x):
        return self.choose.randrange(len(self.shapes[x]))

    def _alike(self, x):
        return self.choose.choice([y for y, own in enumerate(self.shapes) if own == self.shapes[x]])

    def _two_places(self, x):
        """Slices of equal shape, which may be strided, reversed and overlapping."""
        pairs = []
        for extent in self.shapes[x]:
            step = self.choose.choice([1, 1, 1, 1, 2, 3, -1, -2])
            most = -(-extent // abs(step))
            count = self.choose.choice([most, max(most - 2, 1), self.choose.randint(1, most)])
            reach = (count - 1) * abs(step) + 1
            starts = [self.choose.randint(0, extent - reach) for _ in range(2)]
            ends = [(a, a + reach) if step > 0 else (a + reach - 1, a - 1) for a in starts]
            pairs.append([slice(a, b if b >= 0 else None, step) for a, b in ends])
        return tuple(zip(*pairs, strict=True))

    def _slice(self, x):
        parts = [self._add(sliced, x, place=place) for place in self._two_places(x)]
        self._add(self.choose.choice(self.binary), *parts)

    def _pad(self, x):
        def widths(extent):
            ends = (self.choose.randint(-min((extent - 1) // 2, 3), 3) for _ in range(2))
            return (*ends, self.choose.choice([0, 0, 0, 1, 2]))

        axes = self._some_axes(x)[-2:]
        pairs = enumerate(self.shapes[x])
        self._add(padded, x, widths=[widths(n) if a in axes else (0, 0, 0) for a, n in pairs])

    def _join(self, x):
        parts = [x, *(self._alike(x) for _ in range(self.choose.randint(1, 2)))]
        self._add(self.choose.choice([joined, joined, stacked]), *parts, axis=self._some_axis(x))

    def _tile(self, x):
        axis = self._some_axis(x)
        self._add(jnp.tile, x, reps=[3 if a == axis else 1 for a in range(len(self.shapes[x]))])

    def _update(self, x):
        place, source = self._two_places(x)
        method = self.choose.choice(["set", "set", "add", "mul", "min", "max"])
        self._add(updated, x, self._alike(x), place=place, source=source, method=method)

    def _dynamic(self, x):
        sizes = [self.choose.choice([n, self.choose.randint(1, n)]) for n in self.shapes[x]]
        part = self._add(dynamically_sliced, self._alike(x), 0, sizes=sizes)
        if self.choose.random() < 0.6:
            new = self._add(self.choose.choice(self.unary), part)
            self._add(dynamically_updated, x, new, self.choose.choice(list(self.inputs)))

    def _gather(self, x):
        axis, mode = self._some_axis(x), self.choose.choice(["clip", "fill", "wrap"])
        count = self.choose.randint(1, self.shapes[x][axis] + 1)
        self._add(gathered, x, 0, axis=axis, count=count, mode=mode)

    def _pool(self, x):
        axes, pairs = self._some_axes(x)[-2:], list(enumerate(self.shapes[x]))
        sizes = [self.choose.randint(1, min(n, 3)) if a in axes else 1 for a, n in pairs]
        strides = [self.choose.randint(1, size) for size in sizes]
        padding = self.choose.choice(["SAME", "VALID"])
        self._add(pooled, x, sizes=sizes, strides=strides, padding=padding)

    def _stencil(self, x):
        axes = [axis for axis, extent in enumerate(self.shapes[x]) if extent > 2][-2:]
        for _ in range(self.choose.randint(1, 3)):
            x = self._add(smoothed, self._add(self.choose.choice(self.unary), x), axes=axes)

    def _scan(self, x):
        if self.dtype == "int32" and self.choose.random() < 0.5:  # a rounding could move a float's
            self._add(jnp.add, x, self._add(winner, x, axis=self._some_axis(x)))
        else:
            self._add(accumulated, x, axis=self._some_axis(x), reverse=self.choose.random() < 0.3)
