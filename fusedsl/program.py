"""A compiled fusion: kernels and XLA's own operations, in order, over numbered arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class KernelReport:
    name: str
    scheduler: str
    backend: str
    bytes_moved: int


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    location: str


class Call(NamedTuple):
    run: Callable[..., Sequence[Any]]
    operands: Sequence[int]


@dataclass
class Program:
    """Arrays are numbered as they appear: the arguments, then the results of each call."""

    arrays: int  # how many there are so far
    calls: list[Call] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    kernels: list[KernelReport] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    bytes_moved: int = 0

    def add_call(
        self, run: Callable[..., Sequence[Any]], operands: Sequence[int], results: int
    ) -> range:
        self.calls.append(Call(run, operands))
        self.arrays += results
        return range(self.arrays - results, self.arrays)

    def add_program(self, part: "Program", operands: Sequence[int]) -> range:
        self.kernels += part.kernels
        self.fallbacks += part.fallbacks
        self.bytes_moved += part.bytes_moved
        return self.add_call(part, operands, len(part.results))

    def __call__(self, *args: Any) -> list[Any]:
        arrays = list(args)
        for call in self.calls:
            arrays += call.run(*(arrays[number] for number in call.operands))
        return [arrays[number] for number in self.results]
