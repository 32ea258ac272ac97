"""The `while` that `vmap` makes, whose test has axes. `lax.while_loop` refuses to build one."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import primitives

Body = Callable[..., Sequence[Any]]


def batched_while(
    test: Body, step: Body, invariants: Sequence[Any], carries: Sequence[Any]
) -> list[Any]:
    """Step each part of the carries while its own test holds. The test's axes lead every carry.

    Both functions take the invariants and then the carries, and close over no array.
    """
    test_jaxpr, step_jaxpr = (jax.make_jaxpr(f)(*invariants, *carries) for f in (test, step))
    return primitives.while_p.bind(
        *invariants,
        *invariants,
        *carries,
        cond_jaxpr=test_jaxpr,
        cond_nconsts=len(invariants),
        body_jaxpr=step_jaxpr,
        body_nconsts=len(invariants),
    )
