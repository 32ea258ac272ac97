"""Write the tables in docs/operations.md from the compiler's own."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fusedsl.frontend import importer
from fusedsl.ir.dtypes import ALL, FLOATS, INTEGERS, SIGNED, DType
from fusedsl.ir.operations import OPERATIONS

PAGE = Path(__file__).parent.parent / "docs" / "operations.md"
START = "<!-- The rest is written by `python -m scripts.operations`. -->\n"

_FAMILIES = {"floats": FLOATS, "integers": INTEGERS, "signed integers": SIGNED}
_KINDS = {  # by the module that holds the rule
    "arithmetic": "Arithmetic and reductions",
    "scans": "Cumulative",
    "matmul": "Matmuls",
    "linalg": "Small matrices",
    "movement": "Views",
    "indexing": "Indexing, and positions",
    "scatters": "Scatters",
    "windows": "Windows, and reductions with a known function",
    "convolution": "Convolutions",
    "random": "Random",
}


def page() -> str:
    by_hand = PAGE.read_text("utf-8").partition(START)[0]
    elementwise = _table(["Operations", "Types"], _elementwise_rows())
    others = _table(["Kind", "Primitives"], _primitive_rows())
    return f"{by_hand}{START}\n## Elementwise\n\n{elementwise}\n## Other primitives\n\n{others}"


def _elementwise_rows() -> Iterator[list[str]]:
    alike = defaultdict(list)
    for name, operation in OPERATIONS.items():
        alike[_named(operation.accepts)].append(name)
    return ([_listed(names), types] for types, names in alike.items())


def _primitive_rows() -> Iterator[list[str]]:
    by_module = defaultdict(list)
    for name, rule in (importer.RULES | importer.random.KEY_RULES).items():
        if name not in OPERATIONS:
            by_module[getattr(rule, "func", rule).__module__.rpartition(".")[2]].append(name)
    assert by_module.keys() == _KINDS.keys()
    return ([kind, _listed(sorted(by_module[module]))] for module, kind in _KINDS.items())


def _named(dtypes: Iterable[DType]) -> str:
    rest, names = set(dtypes), list[str]()
    if rest == set(ALL):
        return "all"
    for name, family in _FAMILIES.items():
        if rest.issuperset(family):
            rest, names = rest.difference(family), [*names, name]
    return ", ".join([*names, *(x.name for x in ALL if x in rest)]) or "none"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (heads, ["---"] * len(heads), *rows))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
