"""Gives Fusion the methods that are written in modules which it cannot import."""

from typing import Any

from fusedsl.ir import copying, declarations, identity
from fusedsl.ir.fusion import Fusion

_METHODS: dict[str, Any] = {
    "alias": declarations.alias,
    "copy": copying.copy_fusion,
    "__copy__": copying.copy_fusion,
    "__deepcopy__": lambda fusion, memo: fusion.copy(),
    "__eq__": identity.are_equal,
    "__hash__": lambda fusion: hash(identity.structure(fusion)),
    "fingerprint": identity.fingerprint,
}


def install() -> None:
    for name, method in _METHODS.items():
        setattr(Fusion, name, method)
