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
        moves = [self._map, self._combine, self._combine, self._reduce, self._normalize]
        moves += [self._normalize, self._broadcast, self._reshape, self._transpose, self._shift]
        for _ in range(self.choose.randint(3, 10)):
            self.choose.choice(moves)(self._some_value())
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
