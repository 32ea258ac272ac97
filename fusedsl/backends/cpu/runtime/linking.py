"""Links kernels into this process for good: XLA keeps raw pointers to their code."""

import ctypes
import functools
import itertools
import mmap
from collections.abc import Iterable
from typing import NamedTuple

import jax

from fusedsl.backends.cpu.exclusive import exclusive, llvm
from fusedsl.backends.cpu.host import host
from fusedsl.backends.cpu.runtime.objects import Object, from_store
from fusedsl.errors import InternalError


class Target(NamedTuple):
    """A kernel that XLA can call by name, with the keys of the object code that it takes."""

    name: str
    kernel: str
    dispatcher: str


TARGETS: dict[str, Target] = {}  # those that XLA knows, by name
_handlers: dict[str, int] = {}  # their addresses, by key
_dispatchers: dict[str, llvm.ResourceTracker] = {}  # by key
_library_numbers = itertools.count()


def register(name: str, kernel: Object, dispatcher: Object) -> None:
    """Make `kernel` known to XLA, linking it unless the same code is loaded already."""
    with exclusive():
        if kernel.key not in _handlers:
            _handlers[kernel.key] = load_handler(kernel, dispatcher)
        if name not in TARGETS:
            handler = jax.ffi.pycapsule(ctypes.c_void_p(_handlers[kernel.key]))
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
            TARGETS[name] = Target(name, kernel.key, dispatcher.key)


def restore(targets: Iterable[Target]) -> bool:
    """Register an earlier process's targets, and tell whether the code of all was still there."""
    read = functools.cache(from_store)
    for name, kernel_key, dispatcher_key in (x for x in targets if x.name not in TARGETS):
        kernel, dispatcher = read(name, kernel_key), read("fusedsl_dispatcher", dispatcher_key)
        if kernel is None or dispatcher is None:
            return False
        register(name, kernel, dispatcher)
    return True


def load_handler(kernel: Object, dispatcher: Object) -> int:
    """Link a kernel, and return the address of the `@handler` that `handler_ir` gave it."""
    if dispatcher.key not in _dispatchers:
        exports = llvm.JITLibraryBuilder().export_symbol("fusedsl_dispatch")
        _dispatchers[dispatcher.key] = link(dispatcher, exports)
    builder = llvm.JITLibraryBuilder().add_jit_library(_dispatchers[dispatcher.key].name)
    library = link(kernel, builder.export_symbol("handler").export_symbol("handler.mark"))
    if host().is_linux:
        _make_one_map(library["handler.mark"], library["handler"])
    return int(library["handler"])


def link(linked: Object, builder: llvm.JITLibraryBuilder) -> llvm.ResourceTracker:
    """Link object code for good. This process supplies the C library."""
    name = linked.name
    builder.add_object_img(linked.code()).add_current_process()
    try:
        # The linker never takes a name twice, not even after a failure.
        library = builder.link(_linker(), f"{name}.{next(_library_numbers)}")
    except RuntimeError as error:
        cause = "it calls a function that this process lacks, or memory has run out"
        raise InternalError(f"{name} cannot be loaded: {cause}: {error}") from None
    library.detach()  # or its finalizer would unmap the code, perhaps under a running thread
    return library


def _make_one_map(*addresses: int) -> None:
    """Give a library's constants, plan and code the same protection, so that their maps merge.

    They are one allocation, and nothing writes to them. Linux allows a process 65,530 maps, and at
    three for each kernel a long-lived one would run out. If this fails, that is all that is lost.
    """
    start = min(addresses) - min(addresses) % mmap.PAGESIZE
    pages = ctypes.c_void_p(start), ctypes.c_size_t(max(addresses) + 1 - start)
    ctypes.CDLL(None).mprotect(*pages, mmap.PROT_READ | mmap.PROT_EXEC)


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps a library's sections together, as the small code model needs.
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))  # its finalizer would unmap all code
    return linker
