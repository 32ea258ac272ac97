"""JAX's settings are for the user's code, which has been traced by the time that ours is."""

from collections.abc import Iterator
from contextlib import contextmanager

from jax._src.numpy.error import error_checking_behavior

from fusedsl_primitives import stand_ins


@contextmanager
def plain_settings(x64: bool) -> Iterator[None]:
    """Let jax.numpy refuse no promotion and add no checks. `x64` turns 64-bit types on."""
    with stand_ins.plain_settings(x64), error_checking_behavior(all="ignore"):
        yield
