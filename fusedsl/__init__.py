"""A fusion compiler for JAX."""

from fusedsl import methods, ops
from fusedsl.api import fuse
from fusedsl.errors import FusionError
from fusedsl.ir.fusion import Fusion, FusionGuard
from fusedsl.report import explain

methods.install()

__all__ = ["Fusion", "FusionError", "FusionGuard", "explain", "fuse", "ops"]
