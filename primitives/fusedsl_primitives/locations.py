"""Finding the user's source line behind an equation or a call."""

import inspect
import os
import site
from functools import partial
from importlib.util import find_spec
from traceback import walk_stack
from typing import Any

from jax._src import source_info_util, traceback_util
from jax.extend.core import JaxprEqn

Location = tuple[str, int]  # file and line

_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


def user_location(eqn: JaxprEqn) -> Location | None:
    """Return the innermost frame outside JAX and fusedsl at the time when `eqn` was traced.

    One in an installed library, such as Flax, gives way to its caller. JAX records only the frames
    within the traced function, so `fuse(jnp.tanh)` has none.
    """
    frames = partial(source_info_util.user_frames, eqn.source_info.traceback)
    own = (frame for frame in frames() if not frame.file_name.startswith(_INSTALLED))
    frame = next(own, None) or next(frames(), None)
    return None if frame is None else (frame.file_name, frame.start_line)


def caller_location() -> Location | None:
    """Return the innermost frame outside JAX and fusedsl on the current Python stack."""
    stack = ((frame.f_code.co_filename, line) for frame, line in walk_stack(inspect.currentframe()))
    return next((location for location in stack if is_user_file(location[0])), None)


def is_user_file(path: str | None) -> bool:
    return path is not None and source_info_util.is_user_filename(path)


def hide_from_tracebacks(path: str) -> None:
    """Have JAX filter the frames of a file or folder out of tracebacks, as it does its own."""
    traceback_util.register_exclusion(path)


def with_short_traceback(fn: Any) -> Any:
    """Have the errors of `fn` lose JAX's frames and the hidden ones, as those of `jax.jit` do."""
    return traceback_util.api_boundary(fn)


def _declare_library(package: str) -> None:
    """Keep a package's frames out of locations: ours, and those in JAX's errors and in the HLO."""
    spec = find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        source_info_util.register_exclusion(folder + os.sep)


_declare_library("fusedsl")
_declare_library("fusedsl_primitives")
hide_from_tracebacks(os.path.dirname(__file__))
