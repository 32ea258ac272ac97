"""Lets one thread at a time use LLVM, and puts off Ctrl-C until it has finished.

llvmlite takes its own lock and frees its objects in Python code. An exception in the wrong place
leaves that lock held or frees an object twice, and one in a finalizer is lost.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_lock = threading.RLock()

# A child must not inherit a lock that a thread holds which it lacks.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextmanager
def exclusive() -> Iterator[None]:
    with _defer_interrupt(), _lock:
        yield


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # nothing here can be interrupted
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


with exclusive():  # llvmlite calls LLVM while it is imported, so all other modules get it from here
    import llvmlite.binding as llvm  # noqa: F401
