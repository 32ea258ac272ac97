"""Faults that a test puts into the compiler."""

import functools

from fusedsl import compiler


def fresh(function):
    """JAX would find an earlier test's program in its caches."""
    return functools.wraps(function)(lambda *args: function(*args))


def plant(monkeypatch, owner, name, applies=lambda *_: True, error=None):
    """`owner.name` raises for the arguments that it `applies` to."""
    real = getattr(owner, name)

    def faulty(*args, **kwargs):
        if applies(*args):
            raise error or KeyError("planted")
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, faulty)
    monkeypatch.setattr(compiler, "lower_segment", compiler.lower_segment.__wrapped__)
