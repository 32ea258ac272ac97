"""A short script that meets the same internal error. It holds shapes, and none of the data."""

import importlib.metadata
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax

from fusedsl.ir.base import Expr
from fusedsl.ir.cloner import Cloner
from fusedsl.ir.fusion import Fusion
from fusedsl.ir.nodes import OpaqueOp

SHRINKING_SECONDS = 60

_IMPORTS = """
import jax
from jax.lax import GatherDimensionNumbers
from ml_dtypes import bfloat16
from numpy import dtype

from fusedsl import Fusion, FusionGuard
from fusedsl.backends.registry import Backend
from fusedsl.compiler import replay
from fusedsl.ir.monoids import *
from fusedsl.ir.nodes import *
from fusedsl.ir.products import *
from fusedsl.ir.tensor import define
from fusedsl.ir.views import *
from fusedsl.schedule.target import Target
from fusedsl_primitives import Card
"""


def script_for(fusion: Fusion, backend: Any, replay: Callable[..., None], error: Exception) -> str:
    """`replay(fusion, backend)` compiles, and lets every error through."""

    def fails(exprs: Sequence[Expr]) -> bool:
        try:
            replay(_cut_out(fusion, exprs), backend)
        except Exception as other:
            return _origin(other) == _origin(error)
        return False

    exprs = [expr for expr in fusion.exprs() if not isinstance(expr, OpaqueOp)]
    if not fails(exprs):
        return report_of(error, fusion.to_text())
    small = _cut_out(fusion, _fewest(exprs, fails))
    inputs = [f"{x.name} = fusion.input({x.sizes}, {x.dtype.name!r})" for x in small.inputs]
    outputs = f"fusion.output({', '.join(x.name for x in small.outputs)})"
    body = "\n    ".join([*inputs, *map(_as_python, small.exprs()), outputs])
    return (
        f"{report_of(error)}{_IMPORTS}\n"
        f"jax.config.update('jax_enable_x64', {jax.enable_x64.value})\n"
        f"with FusionGuard(Fusion()) as fusion:\n    {body}\n"
        f"replay(fusion, {backend!r})\n"
    )


def report_of(error: Exception, program: object = None) -> str:
    """As comments. `program` is shown where no script can be made that meets the error."""
    versions = [f"{x.name} {x.version}" for x in _installed("fusedsl", "jax", "llvmlite", "islpy")]
    parts = [", ".join(versions), "".join(traceback.format_exception(error, limit=-8))]
    parts += [] if program is None else ["It was compiling:", str(program)]
    lines = "\n".join(parts).replace("\0", " ").splitlines()
    return "".join(f"# {line}\n" for line in lines)


def _installed(*names: str) -> list[importlib.metadata.Distribution]:
    return [found for name in names for found in importlib.metadata.distributions(name=name)]


def _origin(error: BaseException) -> tuple[type, str, int | None]:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), frame.filename, frame.lineno


def _fewest(exprs: list[Expr], fails: Callable[[Sequence[Expr]], bool]) -> list[Expr]:
    """Leaves out ever shorter runs of them."""
    deadline, length = time.monotonic() + SHRINKING_SECONDS, len(exprs)
    while length := length // 2:
        for start in reversed(range(0, len(exprs), length)):
            rest = [*exprs[:start], *exprs[start + length :]]
            if rest and time.monotonic() < deadline and fails(rest):
                exprs = rest
    return exprs


def _cut_out(fusion: Fusion, exprs: Sequence[Expr]) -> Fusion:
    """What they read from others becomes an input, and what others read of them an output."""
    inside = set(exprs)
    read = dict.fromkeys(x for expr in exprs for x in expr.inputs)
    wanted = {*fusion.outputs, *(x for e in fusion.exprs() if e not in inside for x in e.inputs)}
    cloner = Cloner("fusion", [x for x in read if x.definition not in inside])
    return cloner.finish([x for e in exprs for x in e.outputs if x in wanted or x not in read])


def _as_python(expr: Expr) -> str:
    operands = "".join(f"{x.name}, " for x in expr.inputs).rstrip()
    arguments = [f"({operands})", *(f"{key}={x!r}" for key, x in expr.attributes().items())]
    results = ", ".join(x.name for x in expr.outputs)
    return f"[{results}] = define({type(expr).__name__}({', '.join(arguments)}))"
