"""Gives Fusion the methods that are written in modules which it cannot import."""

from typing import Any

from fusedsl.ir import copying, declarations, identity, loading, printing, removal, saving
from fusedsl.ir.extent import shared_constant
from fusedsl.ir.fusion import Fusion
from fusedsl.scheduling import scheduled
from fusedsl.segmenting import segment_fusion

_METHODS: dict[str, Any] = {
    "alias": declarations.alias,
    "copy": copying.copy_fusion,
    "__copy__": copying.copy_fusion,
    "__deepcopy__": lambda fusion, memo: fusion.copy(),
    "__eq__": identity.are_equal,
    "__hash__": lambda fusion: hash(identity.structure(fusion)),
    "fingerprint": identity.fingerprint,
    "assume_equal": declarations.assume_equal,
    "assume_positive": declarations.assume_positive,
    "assume_non_negative": declarations.assume_non_negative,
    "remove": removal.remove,
    "__str__": printing.to_text,
    "to_text": printing.to_text,
    "to_dot": printing.to_dot,
    "to_json": saving.to_json,
    "from_json": staticmethod(loading.from_json),
    "segment": segment_fusion,
    "scheduled": scheduled,
    "zero": property(lambda fusion: shared_constant(fusion, 0)),
    "one": property(lambda fusion: shared_constant(fusion, 1)),
    "true": property(lambda fusion: shared_constant(fusion, True)),
    "false": property(lambda fusion: shared_constant(fusion, False)),
}


def install() -> None:
    for name, method in _METHODS.items():
        setattr(Fusion, name, method)
