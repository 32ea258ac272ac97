"""Importing this gives Fusion and its values the methods that later layers supply."""

from importlib import import_module
from typing import Any, NamedTuple

import fusedsl.ops  # noqa: F401  (its operators)
from fusedsl.ir import copying, declarations, identity, loading, printing, removal, saving
from fusedsl.ir.extent import shared_constant
from fusedsl.ir.fusion import Fusion
from fusedsl.schedule import methods as schedule_methods


class _OnDemand(NamedTuple):
    """A method that needs the whole compiler, which is slow to import."""

    module: str
    name: str

    def __get__(self, fusion: Fusion | None, owner: type) -> Any:
        return getattr(import_module(self.module), self.name).__get__(fusion, owner)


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
    "segment": _OnDemand("fusedsl.segmenting", "segment_fusion"),
    "scheduled": _OnDemand("fusedsl.scheduling", "scheduled"),
    "zero": property(lambda fusion: shared_constant(fusion, 0)),
    "one": property(lambda fusion: shared_constant(fusion, 1)),
    "true": property(lambda fusion: shared_constant(fusion, True)),
    "false": property(lambda fusion: shared_constant(fusion, False)),
}


for _name, _method in _METHODS.items():
    setattr(Fusion, _name, _method)
schedule_methods.install()
