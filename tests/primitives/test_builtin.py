"""Telling JAX's own primitives from a user's."""

import gc
import itertools
import sys

from jax import lax
from jax.extend.core import Primitive

from fusedsl_primitives.builtin import name_if_builtin


def test_a_primitive_of_the_same_name_is_not_jaxs():
    assert name_if_builtin(lax.add_p) == "add"
    assert name_if_builtin(Primitive("add")) == ""


def test_a_module_may_be_imported_during_the_search(monkeypatch):
    """Another thread gets its turn whenever garbage is collected, as this callback does."""
    numbers, thresholds = itertools.count(), gc.get_threshold()

    def import_something(phase, info):
        monkeypatch.setitem(sys.modules, f"imported_meanwhile_{next(numbers)}", sys)

    for _ in range(5000):  # more than Python has spare tuples for, so that listing them allocates
        import_something("start", {})
    gc.callbacks.append(import_something)
    gc.set_threshold(100)
    try:
        assert name_if_builtin(Primitive("add")) == ""
    finally:
        gc.callbacks.remove(import_something)
        gc.set_threshold(*thresholds)
