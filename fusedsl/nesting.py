"""Letting fused functions nest as deep as jitted ones, although each level takes more stack."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# About what a level takes beyond a jit's. It must stay below all that the level takes, or a
# function that calls itself for ever would meet no limit.
EXTRA_FRAMES = 16
CACHED_LEVELS = 4  # deeper ones bypass jit's dispatch, whose C frames have a limit that is fixed

_DEPTH = ContextVar("depth", default=0)
_LOCK = threading.Lock()


@contextmanager
def one_level_deeper() -> Iterator[None]:
    _raise_recursion_limit(EXTRA_FRAMES)
    before = _DEPTH.set(_DEPTH.get() + 1)
    try:
        yield
    finally:
        _DEPTH.reset(before)
        _raise_recursion_limit(-EXTRA_FRAMES)


def is_nested_deeply() -> bool:
    return _DEPTH.get() >= CACHED_LEVELS


def _raise_recursion_limit(frames: int) -> None:
    with _LOCK:
        sys.setrecursionlimit(sys.getrecursionlimit() + frames)
