"""A fusion compiler for JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fusedsl.api.fuse import fuse
from fusedsl.errors import FusionError, FusionWarning
from fusedsl.report import explain

if TYPE_CHECKING:
    from fusedsl import ops
    from fusedsl.ir.fusion import Fusion, FusionGuard
    from fusedsl.schedule.map_fusion import MapFusion

__all__ = [
    "Fusion",
    "FusionError",
    "FusionGuard",
    "FusionWarning",
    "MapFusion",
    "explain",
    "fuse",
    "ops",
]

# The language is slow to import, and a function that is found in the cache needs none of it.
_HOMES = {
    "Fusion": "fusedsl.ir.fusion",
    "FusionGuard": "fusedsl.ir.fusion",
    "MapFusion": "fusedsl.schedule.map_fusion",
}

if not TYPE_CHECKING:  # or the type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name == "ops":
            return import_module("fusedsl.ops")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_module("fusedsl.api.methods")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
