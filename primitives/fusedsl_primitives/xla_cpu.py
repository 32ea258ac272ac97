"""How the installed version of XLA treats a program on a CPU, as far as that bears on its speed.

Each was read off the HLO that it compiles to.
"""

import math
from typing import NamedTuple

import jax


class XlaCpu(NamedTuple):
    multiplies_halves: bool  # with the processor's bfloat16 instructions, and not in float32
    expands_powers: bool  # with a constant exponent such as 2.0, and calls no `pow`
    whole_loop_bytes: float  # that a step may touch, for a loop to be compiled as one function
    copies_for_updates: int  # of a loop's carry, for each static scatter into it


_IS_NEW = jax.__version_info__ >= (0, 12)
XLA_CPU = XlaCpu(
    multiplies_halves=_IS_NEW,
    expands_powers=not _IS_NEW,
    whole_loop_bytes=math.inf if _IS_NEW else 1024,
    copies_for_updates=2 if _IS_NEW else 0,
)
