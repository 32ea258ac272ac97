"""A fusion compiler for JAX."""

from fusedsl import ops
from fusedsl.api import fuse
from fusedsl.errors import FusionError
from fusedsl.ir.fusion import Fusion, FusionGuard
from fusedsl.report import explain

__all__ = ["Fusion", "FusionError", "FusionGuard", "explain", "fuse", "ops"]
