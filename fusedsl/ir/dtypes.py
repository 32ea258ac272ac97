"""The element types that kernels compute with."""

import jax.numpy as jnp
import numpy as np

DType = np.dtype

BOOL = np.dtype(np.bool_)
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
BF16, F16, F32, F64 = (np.dtype(t) for t in (jnp.bfloat16, np.float16, np.float32, np.float64))

HALVES = (BF16, F16)
FLOATS = (*HALVES, F32, F64)
SIGNED = (I8, I16, I32, I64)
UNSIGNED = (U8, U16, U32, U64)
INTEGERS = (*SIGNED, *UNSIGNED)
NUMBERS = (*INTEGERS, *FLOATS)
BITS = (BOOL, *INTEGERS)
ALL = (BOOL, *NUMBERS)

# Only the language has these. It computes on their parts.
PART_OF: dict[DType, DType] = {np.dtype(np.complex64): F32, np.dtype(np.complex128): F64}
COMPLEX_OF = {part: whole for whole, part in PART_OF.items()}
COMPLEX = tuple(PART_OF)


def widened(dtype: DType) -> DType:
    """Return the type in which arithmetic on `dtype` is carried out and accumulated."""
    return F32 if dtype in HALVES else dtype


def lowest(dtype: DType) -> bool | int | float:
    if dtype == BOOL:
        return False
    return -np.inf if dtype in FLOATS else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> bool | int | float:
    if dtype == BOOL:
        return True
    return np.inf if dtype in FLOATS else int(np.iinfo(dtype).max)
