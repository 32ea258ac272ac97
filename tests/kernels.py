"""Looking at the kernels that a function compiles to."""

import pytest

from fusedsl import explain
from fusedsl.backends.registry import Backend
from fusedsl.kernel.nodes import walk


def kernels_of(function, *args):
    """As lowered, before a back end's own passes. `function` must not have been compiled yet."""
    kernels, taking = [], Backend.taking

    def record(backend, kernel, name):
        kernels.append(kernel)
        return taking(backend, kernel, name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backend, "taking", record)
        explain(function, *args)
    return kernels


def statements(kernel, kind):
    return [statement for statement in walk(kernel.body) if isinstance(statement, kind)]
