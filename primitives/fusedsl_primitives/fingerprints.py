"""Digests of jaxprs and plain values, which are alike in every process and hide nothing.

Printing would not do: it rounds numbers, shortens arrays and shows addresses. So each kind of value
is taken apart by a rule, and a value that no rule covers has no digest. That goes for an effect, a
callback, a mesh, and any primitive or class that is not JAX's, whose code a digest cannot see.
"""

import abc
import enum
import functools
import hashlib
import itertools
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType, NoneType
from typing import Any, Generic

import jax
import numpy as np
from jax._src import mesh, source_info_util
from jax._src.lib import xla_client
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var

from fusedsl_primitives.builtin import builtin_name, name_if_builtin
from fusedsl_primitives.inlining import CALLS_WITH_RULES
from fusedsl_primitives.jaxprs import open_jaxpr
from fusedsl_primitives.locations import is_user_file
from fusedsl_primitives.primitive import Compiler, jaxpr_to_compile

LARGEST_CONSTANT_BYTES = 4 << 20

_PRINTED_WHOLE = (NoneType, bool, int, str, bytes)
_PACKAGES = ("jax", "jaxlib", "fusedsl", "fusedsl_primitives")
# These parameters of a call with custom rules matter only to transformations, which always run.
_RULES = frozenset(
    {
        "bwd",
        "fwd_jaxpr_thunk",
        "in_tree",
        "jvp_jaxpr_fun",
        "out_tree",
        "out_trees",
        "policy",
        "rule",
    }
)
_MEMOS = frozenset({"__dict__", "__weakref__", "_hash", "_stripped_weak_type"})
# These choose devices, logs and caches, so a module does not depend on them.
_IRRELEVANT_SETTINGS = (
    "jax_compilation_cache_",
    "jax_default_device",
    "jax_enable_compilation_cache",
    "jax_explain_cache_misses",
    "jax_log",
    "jax_persistent_cache_",
)
# A later import may add settings of its own, and a process that compiles imports more.
_SETTINGS = sorted(name for name in jax.config.values if not name.startswith(_IRRELEVANT_SETTINGS))


class _NoRuleError(Exception):
    """A value holds something that its digest would miss."""


def fingerprint(
    *values: Any, with_lines: bool = False, hoisted: Mapping[int, int] | None = None
) -> str | None:
    """Return a digest of `values` and of JAX's settings, or None if one of them can have none.

    With `with_lines`, it covers the user's source lines. `hoisted` gives, by an array's id, its
    position among the constants that a function takes as arguments.
    """
    settings = jax.config.values
    try:
        text = _Writer(with_lines, hoisted or {}).text([values, [settings[n] for n in _SETTINGS]])
    except Exception:  # not only ours: an array may be out of reach, or an object may hold itself
        return None
    return _digest(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


@dataclass
class _Writer:
    """Turns values into texts, of which two are equal only if the values are."""

    with_lines: bool
    hoisted: Mapping[int, int]
    _texts: dict[int, tuple[Any, str]] = field(default_factory=dict)  # keeps each id in use
    _frames: dict[tuple[int, int], str] = field(default_factory=dict)

    def text(self, value: Any) -> str:
        kind = type(value)
        if kind in _PRINTED_WHOLE:
            return repr(value)
        if kind is tuple or kind is list:
            return f"({','.join(map(self.text, value))})"
        if (known := self._texts.get(id(value))) is None:
            whole = f"{kind.__module__}.{kind.__qualname__}<{self._contents(value)}>"
            known = self._texts[id(value)] = value, f"#{_digest(whole)[:32]}"
        return known[1]

    def _contents(self, value: Any) -> str:
        match value:
            case Jaxpr() | ClosedJaxpr():
                return self._jaxpr(value)
            case xla_client.Traceback():
                return "".join(map(self._frame, *value.raw_frames()))
            case jax.core.Tracer():
                raise _NoRuleError(value)
            case np.ndarray() | np.generic() | jax.Array():
                return self._array(value)
            case np.dtype() if value.names is None:
                return f"{value.name} {value.str}"
            case enum.Enum() if _is_known(type(value)):
                return repr(value)
            case float() | complex():
                return struct.pack("dd", value.real, value.imag).hex()
            case int():
                return int.__repr__(value)
            case set() | frozenset():
                return ",".join(sorted(map(self.text, value)))
            case dict():
                return ",".join(sorted(map(self.text, value.items())))
            case tuple() if _is_known(type(value)):
                return self.text(tuple(value))
            case mesh.AbstractMesh() | jax.sharding.Mesh():
                return _empty_mesh_text(value)
            case jax.NamedSharding():
                return self.text([value.mesh, value.spec, value.memory_kind])
            case jax.tree_util.PyTreeDef():  # an equation is flat, so a tree only groups operands
                return self.text([value.num_leaves, value.children()])
            case Primitive() if name := name_if_builtin(value):  # as in the gradient of a pooling
                return name
            case Primitive():
                raise _NoRuleError(value)
            case jax.P():
                return repr(value)
            case type() if issubclass(value, np.generic):
                return self.text(np.dtype(value))
            case _ if callable(value):
                return _name_of_jax_function(value)
        return self.text([(name, getattr(value, name, None)) for name in _fields_of(value)])

    def _jaxpr(self, closed: Any) -> str:
        jaxpr, consts = open_jaxpr(closed)
        names: dict[Var, str] = {}
        numbers = itertools.count()

        def define(var: Var) -> str:
            names[var] = f"%{next(numbers)}"
            return type(var).__name__ + self.text(var.aval)

        def read(atom: Any) -> str:
            return self.text((atom.val, atom.aval)) if isinstance(atom, Literal) else names[atom]

        lines = [self.text(consts), *map(define, jaxpr.constvars), ";", *map(define, jaxpr.invars)]
        for eqn in jaxpr.eqns:
            lines += [self._operation(eqn), *map(read, eqn.invars), "=", *map(define, eqn.outvars)]
        return " ".join([*lines, ";", *map(read, jaxpr.outvars)])

    def _operation(self, eqn: JaxprEqn) -> str:
        name, params, source = builtin_name(eqn), eqn.params, eqn.source_info
        if not name or eqn.effects:
            raise _NoRuleError(eqn.primitive)
        if name == "fusion":
            if not params["compiler"].may_keep():
                raise _NoRuleError(params["compiler"])
            params = {**params, "jaxpr": in_plain_equations(params["jaxpr"], params["compiler"])}
        elif name in CALLS_WITH_RULES:
            params = {key: value for key, value in params.items() if key not in _RULES}
        elif name == "reduce":  # its jaxpr is the trace of this function
            params = {**params, "computation": None}
        scopes = [(type(scope).__name__, scope.name) for scope in source.name_stack.stack]
        traceback = source.traceback if self.with_lines else None
        return f"{name}{scopes!r}{self.text((sorted(params.items()), eqn.ctx, traceback))}"

    def _frame(self, code: CodeType, instruction: int) -> str:
        if (key := (id(code), instruction)) not in self._frames:
            frame = source_info_util.raw_frame_to_frame(code, instruction)
            self._frames[key] = repr(frame) if is_user_file(code.co_filename) else ""
        return self._frames[key]

    def _array(self, value: Any) -> str:
        if value.nbytes > LARGEST_CONSTANT_BYTES or (array := np.asarray(value)).dtype.hasobject:
            raise _NoRuleError(type(value))
        position = self.hoisted.get(id(value))
        bits = hashlib.sha256(array.tobytes()).hexdigest()
        return self.text([array.dtype, array.shape, bits, position])


def in_plain_equations(jaxpr: Jaxpr, compiler: Compiler) -> Any:
    """Return a fusion's jaxpr with no high-level primitives, which are objects of any kind."""
    return jaxpr_to_compile(jaxpr, compiler) if jaxpr.is_high else jaxpr


def _empty_mesh_text(some_mesh: Any) -> str:
    if not some_mesh.empty:
        raise _NoRuleError(some_mesh)
    return repr(getattr(some_mesh, "abstract_device", None))


def _name_of_jax_function(function: Any) -> str:
    """Return its name, provided that the name leads back to it. That rules out a closure."""
    module, name = function.__module__, function.__name__
    if not module.startswith("jax.") or getattr(sys.modules[module], name, None) is not function:
        raise _NoRuleError(function)
    return f"{module}.{name}"


def _is_known(kind: type) -> bool:
    """Tell whether the code of a class is covered by the versions in a key."""
    return kind.__module__.partition(".")[0] in _PACKAGES


def _fields_of(record: Any) -> list[str]:
    """Return the names of its attributes, without those that only remember a result."""
    kind: Any = type(record)
    names = {*_slots_of(kind), *getattr(record, "__dict__", ())} - _MEMOS
    return sorted(x for x in names if type(getattr(kind, x, None)) is not functools.cached_property)


@functools.cache
def _slots_of(kind: type) -> list[str]:
    """Return the slots of a class, provided that it keeps no state where Python cannot list it."""
    bases = [base for base in kind.__mro__ if base not in (object, abc.ABC, Generic)]
    # JAX gives some classes from C++ the names of its own modules, but they keep their metaclass.
    if not bases or not all(map(_is_known, bases)) or "nanobind" in type(kind).__module__:
        raise _NoRuleError(kind)
    slots = (vars(base).get("__slots__", ()) for base in bases)
    return [name for names in slots for name in ([names] if isinstance(names, str) else names)]
