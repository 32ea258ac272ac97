"""What becomes of an error in the compiler. Unless it is strict, it leaves the work to XLA."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusedsl.errors import DeclinedError, FusionError, FusionWarning, InternalError, Refusal
from fusedsl.limits import LimitError
from fusedsl_primitives import caller_location

REPRODUCERS = "FUSEDSL_REPRODUCERS"
FAULTY: set[str] = set()  # the fusions that have met an internal error in this process
_PASSED_ON = "fusedsl_passes_it_on"
_shown: dict[Any, Any] = {}  # Python's record, by which it shows equal warnings once


@contextmanager
def users_own(kind: type[Exception] = Exception) -> Iterator[None]:
    """Such errors come from the user's pass or schedule, so they reach the user as they are."""
    try:
        yield
    except kind as error:
        if not isinstance(error, InternalError):
            setattr(error, _PASSED_ON, True)
        raise


@dataclass
class Faults:
    """Those of one compilation, which get one warning between them."""

    name: str
    strict: bool
    found: list[Exception] = field(default_factory=list)

    def reason_for(self, error: Exception) -> Refusal:
        """Why something is left to XLA after `error`. If nothing may be, it is raised."""
        if hasattr(error, _PASSED_ON) or isinstance(error, FusionWarning):
            raise error
        if self.strict and isinstance(error, FusionError):
            raise error
        if self.strict:
            message = f"{self.name} is strict, and fusedsl met an internal error: {_summary(error)}"
            raise InternalError(message) from error
        if isinstance(error, DeclinedError):
            return error.refusal
        if isinstance(error, LimitError):
            return Refusal(str(error), "fuse it in smaller parts")
        self.found.append(error)
        FAULTY.add(self.name)
        remedy = f"report it, with the script that {REPRODUCERS} makes"
        return Refusal(f"an internal error of fusedsl's: {_summary(error)}", remedy)

    def without_way_out(self, error: Exception) -> FusionError:
        """To raise where neither kernels nor XLA can run one half of a gradient."""
        self.reason_for(error)
        kind = LimitError if isinstance(error, LimitError) else InternalError
        final = kind(
            f"fusedsl cannot compile {self.name}: {_summary(error)}. XLA would round differently "
            "from the other half of the gradient: fuse it in smaller parts, or pass backend='xla'"
        )
        setattr(final, _PASSED_ON, True)
        return final

    def warn(self, reproducer: Callable[[Exception], str]) -> None:
        """`reproducer` gives the text of a script that meets the same error."""
        if not self.found:
            return
        advice = f"Set {REPRODUCERS} to a folder to get a small script that shows it"
        if folder := os.environ.get(REPRODUCERS):
            advice = _written(Path(folder), self.name, reproducer(self.found[0]))
        warn(
            f"fusedsl met an internal error in {self.name}, and left that part to XLA: "
            f"{_summary(self.found[0])}. Only speed is lost. {advice}."
        )


def warn(message: str) -> None:
    file, line = caller_location() or (__file__, 0)
    warnings.warn_explicit(message, FusionWarning, file, line, registry=_shown)


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def _written(folder: Path, name: str, script: str) -> str:
    from fusedsl.cache import key_of

    path = Path(os.path.expanduser(folder), f"reproduce_{name[:64]}_{key_of(script)[:8]}.py")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(script, encoding="utf-8")
    except OSError as error:
        return f"A script that shows it could not be written: {error}"
    return f"{path} shows it"
