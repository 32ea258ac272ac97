"""Runs a list of passes over an IR, and can verify and print the IR after each."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from fusedsl.errors import FusionError, InternalError
from fusedsl.support import switches

IR = TypeVar("IR")


def run_passes(
    ir: IR,
    passes: Iterable[Callable[..., IR]],
    *arguments: Any,
    name: str,
    made_by: str,
    verify: Callable[[IR], None],
    show: Callable[[IR], str],
    in_place: bool = False,
) -> IR:
    """Return `ir` after each `rewrite(ir, *arguments)`. They may edit it if `in_place`.

    FUSEDSL_DUMP prints, and FUSEDSL_PROVE verifies, what the stage `made_by` gave and then what
    each pass has changed. The `FusionError` that `verify` raises is blamed on that stage or pass.
    """

    def inspect(ir: IR, stage: str) -> None:
        try:
            if switches.is_on(switches.PROVE):
                verify(ir)  # first, since a malformed IR may not be printable
        except FusionError as error:
            raise InternalError(f"{name} is malformed after {stage}: {error}") from error
        if switches.is_on(switches.DUMP):
            print(f"# {name} after {stage}\n{show(ir)}\n", file=sys.stderr)

    inspect(ir, made_by)
    for rewrite in passes:
        before, ir = ir, rewrite(ir, *arguments)
        if in_place or ir is not before:
            own = getattr(rewrite, "func", rewrite)  # it may be a `partial`, or a Mutator
            inspect(ir, getattr(own, "__name__", type(own).__name__))
    return ir
