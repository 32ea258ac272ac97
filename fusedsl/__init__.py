"""A fusion compiler for JAX."""

from typing import TYPE_CHECKING, Any

from fusedsl import methods, ops
from fusedsl.api import fuse
from fusedsl.errors import FusionError, FusionWarning
from fusedsl.ir.fusion import Fusion, FusionGuard
from fusedsl.report import explain
from fusedsl.schedule import methods as schedule_methods

if TYPE_CHECKING:
    from fusedsl.schedule.map_fusion import MapFusion
else:  # or the type checker would accept any name

    def __getattr__(name: str) -> Any:
        """Import MapFusion when it is first used, since it takes part of the compiler along."""
        if name != "MapFusion":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from fusedsl.schedule.map_fusion import MapFusion

        return MapFusion


methods.install()
schedule_methods.install()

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
