"""Count the kernels and bytes of each workload on an H100, under XLA and under fusedsl.

Both are read from the compiled program, so no GPU is needed and nothing is timed.
"""

import argparse
import functools
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from benchmarks import offline
from benchmarks.workloads import WORKLOADS, with_backward
from fusedsl import fuse

FAMILIES = ("layers", "indexing")
MIB = 1 << 20


@dataclass(frozen=True)
class Case:
    name: str
    dtype: str
    backward: bool

    def __str__(self) -> str:
        return f"{self.name}{' + backward' * self.backward}"

    def program(self, **options: Any) -> tuple[Any, ...]:
        """The function and the types of its arguments. With options, it is fused."""
        plain, args = WORKLOADS[self.name].function, _argument_types(self.name, self.dtype)
        function: Callable[..., Any] = fuse(plain, **options) if options else plain
        if self.backward:
            return with_backward(function), jax.eval_shape(plain, *args), *args
        return function, *args


@dataclass(frozen=True)
class Row:
    case: Case
    xla: list[int]  # the bytes of each launch
    ours: list[int]
    in_one_call: list[int]  # `fuse(with_backward(f))`, if that was counted too
    minimum: int  # if the arguments were read once and the results written once

    @property
    def saving(self) -> float:
        return sum(self.xla) / sum(self.ours)


@functools.cache
def _argument_types(name: str, dtype: str) -> tuple[Any, ...]:
    return jax.eval_shape(lambda: WORKLOADS[name].make_args(jnp.dtype(dtype)))


def cases(chosen: Sequence[str], dtype: str) -> Iterator[Case]:
    """`chosen` has names of workloads and of families."""
    for name, workload in WORKLOADS.items():
        if name in chosen or workload.family in chosen:
            yield Case(name, dtype, backward=False)
            if workload.train is not None:
                yield Case(name, dtype, backward=True)


def _traffic(function: Callable[..., Any], *args: Any) -> list[int]:
    return offline.compile_for(offline.H100, function, *args).traffic()


def count(case: Case, backend: str, one_call: bool = False) -> Row:
    plain, *args = case.program()
    arrays = jax.tree.leaves((args, jax.eval_shape(plain, *args)))
    return Row(
        case,
        xla=_traffic(plain, *args),
        ours=_traffic(*case.program(backend=backend)),
        in_one_call=_traffic(fuse(plain, backend=backend), *args) if one_call else [],
        minimum=sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays),
    )


def print_rows(console: Console, title: str, rows: Sequence[Row]) -> None:
    headers = ("XLA\nkernels", "XLA\nMiB", "fusedsl\nkernels", "fusedsl\nMiB", "least\nMiB")
    last = ("XLA over\nfusedsl", "fuse around\nboth, MiB")
    columns = (Column(header, justify="right") for header in (*headers, *last))
    table = Table("workload", *columns, title=title, box=box.SIMPLE_HEAD, collapse_padding=True)
    for row in rows:
        sides = (f for side in (row.xla, row.ours) for f in (len(side), f"{sum(side) / MIB:.1f}"))
        saving = Text(f"{row.saving:.2f}x", "green" if row.saving >= 1 else "red")
        joint = f"{sum(row.in_one_call) / MIB:.1f}" if row.in_one_call else ""
        table.add_row(str(row.case), *map(str, sides), f"{row.minimum / MIB:.1f}", saving, joint)
    console.print(table)
    console.print("With backward, fusedsl is with_backward(fuse(f)), which makes two calls.")
    console.print("The last column is fuse(with_backward(f)), and counts in no mean.")
    for backward, label in [(False, "forward"), (True, "with backward")]:
        if savings := [row.saving for row in rows if row.case.backward == backward]:
            mean = statistics.geometric_mean(savings)
            console.print(f"{label}, geometric mean of {len(savings)}: XLA moves {mean:.2f}x")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    add = parser.add_argument
    add("chosen", nargs="*", metavar="NAME", help="workloads or families; default: layers indexing")
    add("--dtype", choices=["float32", "bfloat16"], default="bfloat16", help="default: bfloat16")
    add("--backend", choices=["triton", "mosaic"], default="triton", help="default: triton")
    options = parser.parse_args(argv)
    known = [*dict.fromkeys(workload.family for workload in WORKLOADS.values()), *WORKLOADS]
    if unknown := [name for name in options.chosen if name not in known]:
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(known)}")
    if not offline.is_installed():
        parser.error("the GPU compilers are missing: pip install -e '.[offline-gpu]', on Linux")

    jax.config.update("jax_platforms", "cpu")
    chosen = cases(options.chosen or FAMILIES, options.dtype)
    rows = [count(case, options.backend, one_call=case.backward) for case in chosen]
    title = f"{options.dtype}, {options.backend}, compiled for an H100 by jax {jax.__version__}"
    print_rows(Console(highlight=False, width=None if sys.stdout.isatty() else 120), title, rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
