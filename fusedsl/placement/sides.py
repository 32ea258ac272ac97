"""The two sides that can run an equation, each with its terms for the model of time.

Terms count operations on an element, as `Operation.cost` does. Those of a CPU are fitted to
`python -m benchmarks.model`, on two AMD Zen 4 cores with jax 0.10.2 and 0.12.2. Those of a GPU
follow from its data sheet and from the programs that XLA compiles for it, and the efficiencies are
guesses. No card has checked them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from fusedsl.analysis.axis_map import axis_map, long_axes
from fusedsl.frontend.equations import LAPACK_CALLS, extents, is_random
from fusedsl.ir.dtypes import HALVES
from fusedsl.ir.fusion import Expr
from fusedsl.ir.matmul import Dot
from fusedsl.ir.nodes import ElementwiseOp, ReductionOp, ViewOp
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.tensor import before_broadcasts, literal_of
from fusedsl.machine.cost import Work
from fusedsl.machine.facts import Execution, Target
from fusedsl.placement.graph import Kind, Node
from fusedsl_primitives import XLA_CPU

# An operation on fewer elements takes as long as on so many: each waits for the one before.
_LEAST_ELEMENTS = 40
_WIDEST_IN_L1 = 256  # N, beyond which a kernel's tile of results passes through a slower cache


@dataclass(frozen=True)
class Side:
    launch_seconds: float
    per_buffer: float = 0  # seconds more, for each operand and result of a launch
    shares_launches: bool = False  # among independent regions, where a launch is worth sharing
    arithmetic: float = 1  # times `Operation.cost`
    # By the label of an expression: operations for each element, in place of the above.
    operations: Mapping[str, float] = field(default_factory=dict)
    random_slowdown: float = 1
    expands_powers: bool = True  # with a constant exponent, into multiplications and roots
    per_term: float = 1  # of a reduction
    per_row: float = 0  # of a reduction along the last axis
    least_vector_reduction: float = 0  # terms; fewer are plain loops, with nothing to do for a row
    far_transpose: float = 0  # more for each element of a transpose that outgrows the fast memory

    matmul_efficiency: float = 1  # of the machine's multiply-adds
    half_matmul_gain: float = 1  # on 16-bit floats
    # For a target with matrix units, in place of both: the share of their float32 rate that is
    # reached without them, by the type of the operands. Other types count as float32.
    without_units: Mapping[str, float] = field(default_factory=dict)
    least_tile: tuple[int, int, int] = (1, 1, 1)  # M, N and K are padded to multiples of these
    packing: tuple[float, ...] = (0, 0, 0)  # for each element of the two operands and the result
    far_packing: float = 0  # more, for a right operand in float32 that outgrows the fast memory
    per_matrix: float = 0  # of a batch
    largest_in_a_lane: int = 0  # M, N and K, up to which each lane can take a matrix of a batch
    splits_k: bool = True

    # These are XLA's alone.
    # The most loops that each compute an operation again, so that it need not be stored. A bound
    # also keeps the estimate linear in the program.
    cheap_repeats: int = 4
    costly_repeats: int = 1
    joins_siblings: bool = False  # loops that read one array become one with several results
    widens_halves: bool = False  # a matmul without a gain works on copies in float32
    whole_loop_bytes: float = 0  # a step, up to which a whole loop is one serial function
    copies_for_updates: int = 0  # passes over the array, for each scatter
    per_lapack_row: float = 0  # of each small matrix that a library factors or solves with


_KERNEL_MOVES = {"transpose": 6, "pad": 3, "concatenate": 2, "gather": 3, "update": 3, "flip": 1}
_XLA_MOVES = {"transpose": 25, "pad": 20, "concatenate": 10, "gather": 8, "flip": 2}
_XLA_SLOW_FUNCTIONS = {"exp": 35, "log": 36, "log1p": 60, "expm1": 60, "logistic": 45, "sin": 90}
_XLA_SLOW_FUNCTIONS |= {"cos": 90, "tan": 150, "erf_inv": 160, "pow": 450, "atan2": 700}
_XLA_SLOW_FUNCTIONS |= {"rem": 950, "cbrt": 1000, "tanh": 24, "erf": 26, "argmax": 280}


# The shares of cuBLAS's rate that the matmuls of kernels reach, with the same instructions.
_ON_TENSOR_CORES, _WITHOUT_TENSOR_CORES = 0.7, 0.4


def kernel_side(target: Target) -> Side:
    return (
        _cpu_kernels(target) if target.execution is Execution.VECTOR_LOOPS else _gpu_kernels(target)
    )


def xla_side(target: Target) -> Side:
    """Describe the code that the installed version of XLA makes for `target`."""
    return _cpu_xla(target) if target.execution is Execution.VECTOR_LOOPS else _gpu_xla(target)


def _gpu_kernels(target: Target) -> Side:
    speeds = target.speeds
    share = _WITHOUT_TENSOR_CORES / speeds.multiply_adds_per_second
    return Side(
        speeds.launch_seconds,
        shares_launches=True,
        matmul_efficiency=_ON_TENSOR_CORES * speeds.matrix_unit_share,
        half_matmul_gain=speeds.half_matmul_gain,
        without_units={
            "float32": share * speeds.operations_per_second,
            "float64": share * speeds.float64_per_second,
        },
        least_tile=(target.matrix_m, target.matrix_k, target.matrix_k),
    )


def _gpu_xla(target: Target) -> Side:
    speeds = target.speeds
    return Side(
        speeds.launch_seconds,
        least_vector_reduction=math.inf,  # each reduction takes its producers into its own kernel
        half_matmul_gain=speeds.half_matmul_gain,
        without_units={  # cuBLAS has tensor cores for more types than kernels have
            "float32": speeds.operations_per_second / speeds.multiply_adds_per_second,
            "float64": speeds.float64_matmul_per_second / speeds.multiply_adds_per_second,
            "int8": 2 * speeds.half_matmul_gain,
        },
        least_tile=(target.matrix_k,) * 3,
        cheap_repeats=16,
        costly_repeats=4,
        joins_siblings=True,
    )


def _cpu_kernels(target: Target) -> Side:
    return Side(
        target.speeds.launch_seconds,
        per_buffer=10e-9,
        operations=_KERNEL_MOVES | {"argmax": 12},
        per_term=2,
        per_row=20,
        least_tile=(1, target.lanes, 1),
        packing=(8, 20, 8),
        far_packing=15,
        per_matrix=300,
        largest_in_a_lane=4,
    )


def _cpu_xla(target: Target) -> Side:
    speeds = target.speeds
    return Side(
        launch_seconds=50e-9,
        arithmetic=1.3,
        operations=_XLA_MOVES | _XLA_SLOW_FUNCTIONS | {"argmin": 280},
        random_slowdown=5,  # its rounds are a loop through memory
        expands_powers=XLA_CPU.expands_powers,
        per_term=10,
        per_row=200,
        far_transpose=250,
        matmul_efficiency=0.92,
        half_matmul_gain=speeds.half_matmul_gain if XLA_CPU.multiplies_halves else 1,
        least_tile=(1, 4, 1),
        packing=(2, 35, 0),
        per_matrix=300,
        splits_k=False,
        widens_halves=True,
        least_vector_reduction=4096,  # for which it calls a library, that reads from memory
        whole_loop_bytes=XLA_CPU.whole_loop_bytes,
        copies_for_updates=XLA_CPU.copies_for_updates,
        per_lapack_row=100 * target.lanes,  # 25 ns, whatever the vectors
    )


def count_arithmetic(node: Node, side: Side, target: Target) -> Work:
    if node.kind is Kind.MATMUL and node.matrices:
        return _matmul_work(node, side, target)
    if node.name in LAPACK_CALLS and node.has_kernel and side.per_lapack_row:
        rows = math.prod(extents(node.eqn.invars[0].aval)[:-1])
        solved = node.size * side.per_term  # with many right-hand sides it is a matmul
        return Work(operations=rows * side.per_lapack_row + solved)
    slowdown = side.random_slowdown if is_random(node.eqn) else 1
    return Work(operations=slowdown * sum(_count_operations(x, side, target) for x in node.exprs))


def _count_operations(expr: Expr, side: Side, target: Target) -> float:
    each: float = 0
    match expr:
        case ElementwiseOp(operation=name):
            if name == "pow" and side.expands_powers:
                name = "sqrt" if literal_of(before_broadcasts(expr.inputs[1])) else name
            each = side.operations.get(name, side.arithmetic * OPERATIONS[name].cost)
        case ReductionOp(inputs=(terms, *_), axes=axes):
            has_rows = terms.ndim - 1 in axes and terms.size >= side.least_vector_reduction
            finishing = has_rows * expr.output.size * side.per_row
            return terms.size * side.operations.get(expr.label, side.per_term) + finishing
        case ViewOp() if expr.label != "transpose":
            each = side.operations.get(expr.label, 0)
        case ViewOp() if not _keeps_rows(expr):
            is_far = expr.output.nbytes > target.fast_memory
            each = side.operations.get("transpose", 0) + is_far * side.far_transpose
    return each * max(expr.output.size, _LEAST_ELEMENTS) if each else 0


def _keeps_rows(transpose: Expr) -> bool:
    """Tell whether a transpose leaves the last axis where it is, and so moves whole rows."""
    [axes] = axis_map(transpose)
    before, after = (long_axes(x.shape) for x in (transpose.inputs[0], transpose.output))
    return not before or axes.get(before[-1]) == after[-1]


def _matmul_work(node: Node, side: Side, target: Target) -> Work:
    assert node.matrices is not None
    batch, m, n, k = node.matrices
    elements = batch * (m * k + k * n + m * n)
    is_half = any(getattr(var.aval, "dtype", None) in HALVES for var in node.operands)
    gain = side.half_matmul_gain if is_half and node.matrices.reuses_both else 1
    widening = 2 * 4 * elements if is_half and side.widens_halves and gain == 1 else 0
    if not node.matrices.reuses_both:  # a vector on one side, so it is a plain reduction
        programs = math.inf if side.splits_k or batch > 1 else 1
        return Work(widening, batch * m * n * k * side.per_term, programs=programs)
    if batch >= target.lanes and max(m, n, k) <= side.largest_in_a_lane:
        return Work(operations=2 * batch * m * n * k + 5 * elements)  # the 5 are for shuffles
    left, right, result = side.packing
    is_far = not is_half and 4 * k * n > target.fast_memory / 2  # it is read across its rows
    right += is_far * side.far_packing
    result *= 3 if n > _WIDEST_IN_L1 and not node.is_never_stored else 1
    packing = batch * (left * m * k + right * k * n + result * m * n + side.per_matrix)
    padded = (size + -size % least for size, least in zip((m, n, k), side.least_tile, strict=True))
    share = _share_without_units(node, side, target) or side.matmul_efficiency * gain
    programs = math.inf if side.splits_k else max(batch * m * n / 2048, 1)  # results for each
    return Work(widening, packing / gain, batch * math.prod(padded) / share, programs)


def _share_without_units(matmul: Node, side: Side, target: Target) -> float | None:
    """Return the share of the matrix units' rate that `matmul` gets, if it cannot use them."""
    monoids = (expr.monoid for expr in matmul.exprs if isinstance(expr, ReductionOp))
    dot = next((monoid for monoid in monoids if isinstance(monoid, Dot)), None)
    if not target.matrix_units or (dot and target.has_matrix_unit_for(dot.dtype, dot.precision)):
        return None
    dtype = dot.dtype if dot else matmul.eqn.invars[0].aval.dtype  # type: ignore[attr-defined]
    return side.without_units.get(dtype.name, side.without_units["float32"])
