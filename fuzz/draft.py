"""A program while it is being written, and the random choices that its moves share."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from fuzz.cases import NAMESPACE, Input, names_in, target_of

T = TypeVar("T")

KEY = "key"  # the dtype of a value that is a random key
FLOATS = ["float32", "bfloat16", "float16", "float64"]
INTEGERS = [f"{sign}int{bits}" for bits in (32, 8, 16, 64) for sign in ("", "u")]
EXTENTS = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65]
EXTENTS += [96, 127, 128, 129, 130, 255, 256, 257, 384, 512, 1000, 1024, 2051, 4096, 8200, 40_001]
# Row lengths whose last vector has only one or two live lanes, or only one masked lane.
RAGGED = [17, 17, 33, 65, 65, 66, 129, 191, 257, 577, 1025]
# What a move raises if it is not for this type or shape, or not in this version of JAX.
NOT_FOR_THIS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, Warning)


def draw_weighted(choose: random.Random, weights: Mapping[T, float]) -> T:
    return choose.choices(list(weights), list(weights.values()))[0]


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> tuple[tuple[int, ...], str]:
        return self.shape, self.dtype

    def abstract(self) -> jax.ShapeDtypeStruct:
        is_key = self.dtype == KEY
        return jax.ShapeDtypeStruct(self.shape, jax.random.key(0).dtype if is_key else self.dtype)

    def __str__(self) -> str:
        return self.name


class Draft:
    def __init__(self, choose: random.Random, largest: int, x64: bool, kinds: list[str]) -> None:
        """Start a program with inputs of these `kinds`, and arrays of about `largest` elements."""
        self.choose, self.largest, self.kinds = choose, largest, kinds
        self.dtypes = [name for name in (*FLOATS, *INTEGERS, "bool") if x64 or "64" not in name]
        self.extents = EXTENTS
        self.inputs: list[Input] = []
        self.lines: list[str] = []
        self.values: dict[str, Value] = {}  # that the next line may read
        self._numbers = itertools.count()

    def one_of(self, *choices: Any) -> Any:
        return self.choose.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.choose.random() < probability

    def between(self, low: int, high: int) -> int:
        return self.choose.randint(low, max(low, high))

    def dtype(self, among: list[str] | None = None) -> str:
        return self.choose.choice([name for name in self.dtypes if not among or name in among])

    def axis(self, x: Value) -> int:
        return self.one_of(x.ndim - 1, self.between(0, x.ndim - 1))

    def axes(self, x: Value) -> tuple[int, ...]:
        if x.ndim and self.chance(0.5):
            return (self.axis(x),)
        return tuple(axis for axis in range(x.ndim) if self.chance(0.6))

    def extent(self, beside: int = 1) -> int:
        """Draw the extent of an axis, in an array whose other axes have `beside` elements."""
        fitting = [n for n in self.extents if n * beside <= self.largest] or [1]
        return 0 if self.chance(0.008) else self.choose.choice(fitting)

    def shape(self, ndim: int) -> tuple[int, ...]:
        """Draw a few shapes and return the largest, so that its size is near `largest`."""
        tries: list[list[int]] = [[] for _ in range(self.one_of(1, 3, 6))]
        for shape in tries:
            for _ in range(ndim):
                shape.append(self.extent(math.prod(shape)))
        return tuple(self.choose.sample(max(tries, key=math.prod), ndim))

    def recent(self) -> Value:
        """Draw a value, most often a late one, so that chains grow long."""
        usable = [x for x in self.values.values() if not self.is_auxiliary(x)]
        return usable[max(0, len(usable) - 1 - int(self.choose.expovariate(0.7)))]

    def latest(self) -> Value:
        """Return the value of the last line, or the first input if there is no line yet."""
        return self.values[target_of(self.lines[-1]) if self.lines else self.inputs[0].name]

    def like(self, x: Value, shape: tuple[int, ...] | None = None) -> Value:
        """Draw an earlier value, or a new input, that has the type of `x`."""
        shape = x.shape if shape is None else shape
        alike = [y for y in self.values.values() if (y.shape, y.dtype) == (shape, x.dtype)]
        others = [y for y in alike if y is not x or self.chance(0.2)]
        return self.one_of(*others) if others and self.chance(0.7) else self.input(shape, x.dtype)

    def partner(self, x: Value) -> str:
        """Draw a literal or a value that broadcasts against `x`."""
        if self.chance(0.25):
            return self.literal(x.dtype)
        if self.chance(0.6):
            return self.like(x).name
        return self.like(x, tuple(1 if self.chance(0.5) else n for n in x.shape)).name

    def literal(self, dtype: str) -> str:
        numbers: list[Any] = [0, 1, 1, 2, 3, 4, 7, 31, 32, 100]
        if dtype in FLOATS:
            numbers += [-1, 0.5, 0.1, -2.5, 1e-3, -0.0, "inf", "-inf", "nan"]
        elif dtype in INTEGERS:
            numbers += [jnp.iinfo(dtype).min, jnp.iinfo(dtype).max, 1 if dtype[0] == "u" else -1]
        return f"np.array({self.one_of(*numbers)}, '{dtype}')"

    def indices(self, shape: tuple[int, ...], extent: int) -> Value:
        dtype = self.dtype(INTEGERS) if self.chance(0.3) else "int32"
        return self.input(shape, dtype, f"below {extent}")

    def input(self, shape: tuple[int, ...], dtype: str, kind: str | None = None) -> Value:
        value = self.new_value(shape, dtype)
        kind, seed = kind or self.one_of(*self.kinds), self.between(0, 999)
        self.inputs.append(Input(value.name, shape, dtype, kind, seed))
        return value

    def line(self, expression: str) -> Value:
        """Add a line and return its value. If JAX refuses the expression, raise its error."""
        shapes = {name: self.values[name].abstract() for name in names_in(expression)}
        result = jax.eval_shape(lambda given: eval(expression, NAMESPACE | given), shapes)
        if (
            result.size > 4 * self.largest
            or str(result.dtype) not in self.dtypes
            or result.ndim > 6
        ):
            raise ValueError("it is unlike the arrays that programs have")
        value = self.new_value(result.shape, str(result.dtype))
        self.lines.append(f"{value} = {expression}")
        return value

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def new_value(self, shape: tuple[int, ...], dtype: str) -> Value:
        name = self.new_name()
        self.values[name] = Value(name, shape, dtype)
        return self.values[name]

    def is_auxiliary(self, x: Value) -> bool:
        return any(given.name == x.name for given in self.inputs[1:])
