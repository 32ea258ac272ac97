"""Compiled fusions and the decisions before them, kept on disk so that a process can skip both.

An entry is data: JSON, and for a fusion StableHLO, whose kernels are in the store of object code.
The primitive's part of a key is a fingerprint of the program. This module adds the compiler and the
machine. It imports no stage of the compiler, since that takes longer than all else that is left.
"""

from __future__ import annotations

import functools
import gc
import glob
import hashlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import fusedsl_primitives
from fusedsl.errors import FusionError
from fusedsl.support import cache, faults, switches
from fusedsl.support.options import Options

MODULES = cache.Store("fusions", most_bytes=256 << 20)
DECISIONS = cache.Store("decisions", most_bytes=16 << 20)

_FOLDERS = str(Path(__file__).parents[1]), str(Path(fusedsl_primitives.__file__).parent)
_LIBRARIES = ("islpy", "llvmlite", "networkx", "sympy")
_IMPORTED = ("jax", "jaxlib.version", "ml_dtypes", "numpy")
_TABLES = (  # those that the manual shows how to fill from outside
    ("backends.cpu.elementwise", "RULES"),
    ("frontend.rules", "RULES"),
    ("ir.operations", "OPERATIONS"),
    ("kernel.math.expansions", "EXPANSIONS"),
    ("schedule.schedulers", "SCHEDULERS"),
)


def is_allowed(options: Options) -> bool:
    """Tell whether nothing asks for the compiler to run: a check, a timing or the user's code."""
    is_checked = any(map(switches.is_on, (switches.CHECK, switches.DUMP, switches.PROVE)))
    has_more = bool(options.passes) or options.autotune or options.interpret
    return cache.root() is not None and not (is_checked or has_more or _is_extended())


def _is_extended() -> bool:
    """Tell whether a user has put their own code in the compiler's tables, which no key covers."""
    tables = (getattr(sys.modules.get(f"fusedsl.{path}"), name, {}) for path, name in _TABLES)
    return any(_holds_foreign_code(row) for table in tables for row in list(table.values()))


def _holds_foreign_code(value: Any, depth: int = 4) -> bool:
    if isinstance(value, FunctionType):
        if (package := (value.__module__ or "").partition(".")[0]) != "fusedsl":
            return package not in ("jax", "numpy", "fusedsl_primitives")
        inner = gc.get_referents(*value.__closure__ or ())
    elif isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    else:
        inner = list(vars(value).values()) if is_dataclass(value) else []
    return depth > 0 and any(_holds_foreign_code(each, depth - 1) for each in inner)


def recall_module(fingerprint: str) -> bytes | None:
    """Return the bytecode of a module, with its kernels loaded, or None if any of it is missing."""
    from fusedsl.backends.cpu.runtime import linking

    if (entry := _read(MODULES, fingerprint)) is None:
        return None
    header, _, bytecode = entry.partition(b"\n")
    targets = [linking.Target(*fields) for fields in json.loads(header)]
    try:
        return bytecode if linking.restore(targets) else None
    except FusionError:  # compiling meets it again, and knows what to do about it
        return None


def keep_module(fingerprint: str, module: fusedsl_primitives.Module) -> None:
    """Keep a module, unless it calls more than kernels: only lowering loads LAPACK, for one."""
    from fusedsl.backends.cpu.runtime.linking import TARGETS

    if all(name in TARGETS for name in module.targets):
        header = json.dumps([TARGETS[name] for name in module.targets])
        _write(MODULES, fingerprint, header.encode() + b"\n" + module.bytecode)


def decision(question: object, decide: Callable[[], list[int]]) -> list[int]:
    """Return `decide()`, which must depend only on `question`, or its kept answer."""
    if (fingerprint := fusedsl_primitives.fingerprint(question)) is None:
        return decide()
    if (entry := _read(DECISIONS, fingerprint)) is not None:
        return list(json.loads(entry))
    answer = decide()
    _write(DECISIONS, fingerprint, json.dumps(answer).encode())
    return answer


def _read(store: cache.Store, fingerprint: str) -> bytes | None:
    key = _key_for(fingerprint)
    return None if key is None else store.read(key)


def _write(store: cache.Store, fingerprint: str, content: bytes) -> None:
    """Write an entry, except after an internal error, since the process remembers its fallback.

    Nor write after an edit to the source: the code that ran may be neither the old nor the new.
    """
    if not faults.FAULTY and _sources() == _SOURCES and (key := _key_for(fingerprint)):
        store.write(key, content)


def _key_for(fingerprint: str) -> str | None:
    from fusedsl.backends.cpu.host import host

    try:
        processor = vars(host()) | {"features": sorted(host().features)}
    except FusionError:  # which is for the compiler to raise
        return None
    software = _software()
    return software and cache.key_of(fingerprint, processor, software)


@functools.cache
def _software() -> str | None:
    """Return a digest of the compiler and of its libraries, or None without its source."""
    versions = [sys.modules[name].__version__ for name in _IMPORTED]
    digest = hashlib.sha256(repr([sys.version, versions, *map(cache.release, _LIBRARIES)]).encode())
    try:
        for path, _, _ in _SOURCES:
            with open(path, "rb", buffering=0) as file:
                digest.update(hashlib.sha256(file.readall()).digest())
    except OSError:
        return None
    return digest.hexdigest() if _SOURCES else None


def _sources() -> list[tuple[str, int, int]]:
    """Return the path, the size and the time of the last change of each file of the compiler."""
    patterns = (f"{glob.escape(folder)}/**/*.py" for folder in _FOLDERS)  # none in an archive
    try:
        files = {path: os.stat(path) for x in patterns for path in glob.glob(x, recursive=True)}
    except OSError:  # it is being replaced
        return []
    return sorted((path, file.st_size, file.st_mtime_ns) for path, file in files.items())


_SOURCES = _sources()  # as they were when the compiler was imported
