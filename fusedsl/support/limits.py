"""The largest programs and files that fusedsl takes. docs/limits.md says what happens past each."""

from fusedsl.errors import FusionError

FUSION_OPERATIONS = 200_000
RANK = 64  # as in numpy
ELEMENTS = 2**60  # of a tensor or a loop nest, so that no offset overflows 64 bits
OFFSET_BITS = 62  # of any step of computing an index in a kernel
SCALAR_BITS = 1000  # each squaring of a symbolic integer doubles them; this many fit in a float

# The segmenter cuts a Fusion so that no kernel is past these.
KERNEL_OPERATIONS = 4096
GUARD_OPERATIONS = 32  # what a piece of a pad or a concatenation counts as, for its code is copied
KERNEL_NESTS = 64
CONCATENATED_PARTS = 64
INDEX_TERMS = 64
INDEX_BITS = 36  # of the steps of computing an index with divisions, which nesting inflates
NESTED_LOOKUPS = 4  # of an index from data, that was itself read at an index from data

LOOP_OPERATIONS = 16_384  # in the bodies of a loop that is one kernel
SEARCHED_OPERATIONS = 192  # that a rewrite looks through, from one reduction or gather
RECOMPUTED_CHAIN = 512  # operations in a row that a backward pass repeats

# Nothing cuts a kernel that is scheduled by hand, so it may be larger.
HAND_KERNEL_OPERATIONS = 32_768
HAND_KERNEL_NESTS = 192
LOOP_INDEX_TERMS = 4096  # of any index, once splits and swizzles have added theirs
TENSOR_TRANSFORMS = 256
SCHEDULE_STEPS = 200_000

ISL_OPERATIONS = 500_000  # for one question

JSON_BYTES = 64 << 20
SAVED_BODY_DEPTH = 16  # of loops and branches inside one another
JSON_DEPTH = 16 + 4 * SAVED_BODY_DEPTH
FORMULA_OPERATIONS = 128  # of a term or a repair of a one-pass sum


class LimitError(FusionError):
    """A program or a file is past a limit. The message names the limit and what exceeded it."""


def check_limit(count: int, limit: int, what: str) -> None:
    """Raise LimitError if `count` is past `limit`. `what` is a plural: "axes in a tensor"."""
    if count > limit:
        raise LimitError(f"{count:,} {what} are past the limit of {limit:,}")
