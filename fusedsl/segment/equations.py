"""Kinds of equation, and their sizes, for the choices that are made on a jaxpr."""

import math
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from fusedsl.frontend.importer import has_rule, is_accepted
from fusedsl.frontend.products import Matrices
from fusedsl.ir.dtypes import FLOATS
from fusedsl.ir.products import is_worth_recomputing
from fusedsl_primitives import called_jaxpr, is_elementwise, open_jaxpr, variables

_SYMBOLIC_EXTENT = 1024  # stands in for an extent that `jax.export` leaves open
SMALLEST = 2**16  # elements. A smaller array stays in cache, so storing it costs little.

SAME_BYTES = frozenset({"copy", "name", "pvary", "reshape", "squeeze", "stop_gradient"})
# These leave every element where a loop over the result expects it.
ALIGNED = SAME_BYTES | {"broadcast_in_dim", "iota"}
SLICES = frozenset({"dynamic_slice", "gather", "slice"})
MOVES = SLICES | {"concatenate", "pad", "rev", "split", "stack", "tile", "transpose", "unstack"}
VIEWS = ALIGNED | MOVES | {"empty"}
REDUCTIONS = frozenset(f"reduce_{op}" for op in ("and", "max", "min", "or", "prod", "sum", "xor"))
FOLDS = REDUCTIONS | {"argmax", "argmin"}
_ELEMENTWISE_WITH_OWN_RULES = frozenset({"add_any", "clamp", "convert_element_type", "select_n"})
_RANDOM_PREFIXES = ("philox", "random_", "raw_bits", "threefry")


def extents(aval: Any) -> list[int]:
    return [n if isinstance(n, int) else _SYMBOLIC_EXTENT for n in getattr(aval, "shape", ())]


def elements(aval: Any) -> int:
    return math.prod(extents(aval))


def bytes_of(aval: Any) -> int:
    return elements(aval) * aval.dtype.itemsize if isinstance(aval, jax.core.ShapedArray) else 0


def within(eqn: JaxprEqn) -> list[JaxprEqn]:
    """What `eqn` comes to once calls are inlined."""
    body = called_jaxpr(eqn)
    return [eqn] if body is None else [e for x in open_jaxpr(body)[0].eqns for e in within(x)]


def has_rules(eqn: JaxprEqn) -> bool:
    """Tells whether the importer has a rule for all that `eqn` comes to."""
    return all(map(has_rule, within(eqn)))


def makes_floats(eqn: JaxprEqn) -> bool:
    return any(getattr(var.aval, "dtype", None) in FLOATS for var in eqn.outvars)


def is_arithmetic(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _ELEMENTWISE_WITH_OWN_RULES or is_elementwise(eqn.primitive)


def is_in_step(eqn: JaxprEqn) -> bool:
    """Whether a kernel can feed it an operand tile by tile."""
    if called_jaxpr(eqn) is not None:
        return all(map(is_in_step, within(eqn)))
    name = eqn.primitive.name
    return name in ALIGNED or name in REDUCTIONS or name == "transpose" or is_arithmetic(eqn)


def is_random(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name.startswith(_RANDOM_PREFIXES)


def matrices(dot: JaxprEqn) -> Matrices:
    left, right = (extents(atom.aval) for atom in dot.invars)
    return Matrices.of(left, right, dot.params["dimension_numbers"])


def is_large_product(eqn: JaxprEqn) -> bool:
    """Whether kernels would make its tiles again wherever they read it, and never store it."""
    if eqn.primitive.name != "dot_general":
        return False
    sizes = matrices(eqn)
    is_tiled = sizes.reuses_both and makes_floats(eqn)
    is_large = is_tiled and is_worth_recomputing(sizes.rows, sizes.columns, sizes.terms)
    return is_large and is_accepted(eqn)


def made_in_tiles(eqns: Iterable[JaxprEqn]) -> set[Var]:
    """The large products, and the arrays of their size that follow from them."""
    tiled: set[Var] = set()
    for eqn in eqns:
        sizes = {elements(var.aval) for var in variables(eqn.invars) if var in tiled}
        if is_large_product(eqn):
            tiled.update(eqn.outvars)
        elif sizes and is_in_step(eqn):
            tiled.update(var for var in eqn.outvars if elements(var.aval) in sizes)
    return tiled
