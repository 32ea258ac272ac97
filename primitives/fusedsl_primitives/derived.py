"""Binding what a transformation made of a fusion's jaxpr."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jax.extend.core import Jaxpr

from fusedsl_primitives.primitive import Compiler, bind_fusion
from fusedsl_primitives.references import call_without_refs, uses_refs


def bind_derived(compiler: Compiler, jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """Bind a transformed jaxpr as a fusion. A custom rule may have brought Refs into it."""
    call = partial(bind_fusion, compiler)
    if uses_refs(jaxpr):
        return call_without_refs(call, compiler.leave_to_jax, jaxpr, operands)
    return call(jaxpr, operands)
