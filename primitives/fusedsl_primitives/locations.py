"""Finding the user's source line behind an equation or a call."""

import os
from importlib.util import find_spec

from jax._src import source_info_util, traceback_util
from jax.extend.core import JaxprEqn

Location = tuple[str, int]  # file and line


def user_location(eqn: JaxprEqn) -> Location | None:
    """The innermost frame outside JAX and fusedsl at the time when `eqn` was traced."""
    return _innermost_user_frame(eqn.source_info.traceback)


def caller_location() -> Location | None:
    """The innermost frame outside JAX and fusedsl on the current Python stack."""
    return _innermost_user_frame(source_info_util.Traceback.get_traceback())


def is_user_file(path: str | None) -> bool:
    return path is not None and source_info_util.is_user_filename(path)


def hide_from_tracebacks(path: str) -> None:
    """Have JAX filter the frames of a file or folder out of tracebacks, as it does its own."""
    traceback_util.register_exclusion(path)


def _innermost_user_frame(traceback: source_info_util.Traceback | None) -> Location | None:
    frame = next(source_info_util.user_frames(traceback), None)
    return None if frame is None else (frame.file_name, frame.start_line)


def _declare_library(package: str) -> None:
    """Keep a package's frames out of locations: ours, and those in JAX's errors and in the HLO."""
    spec = find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        source_info_util.register_exclusion(folder + os.sep)


_declare_library("fusedsl")
_declare_library("fusedsl_primitives")
hide_from_tracebacks(os.path.dirname(__file__))
