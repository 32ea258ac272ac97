"""Cost is bytes, then operations."""

# A core does about this many operations on an element in the time that memory delivers a byte.
OPERATIONS_PER_BYTE = 10


def cost_of(bytes_moved: int, operations: int) -> float:
    """In bytes."""
    return bytes_moved + operations / OPERATIONS_PER_BYTE
