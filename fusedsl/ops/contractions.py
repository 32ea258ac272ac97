"""Matrix products, as a multiply and a sum."""

from typing import Any

from fusedsl.errors import FusionError
from fusedsl.ir.dtypes import BOOL, widened
from fusedsl.ir.extent import may_equal
from fusedsl.ir.tensor import TensorView
from fusedsl.ops.checks import as_dtype, as_tensor
from fusedsl.ops.elementwise import convert, result_type
from fusedsl.ops.reductions import reduce
from fusedsl.ops.views import broadcast_in_dim, expand_dims


def matmul(a: TensorView, b: TensorView, *, preferred_element_type: Any = None) -> TensorView:
    """Products are taken and summed in the result's type, or in float32 if that is a half."""
    a, b = as_tensor(a, "matmul"), as_tensor(b, "matmul")
    summed = max(b.ndim - 2, 0)
    if not (a.ndim and b.ndim and may_equal(a.shape[-1], b.shape[summed])):
        raise FusionError(f"matmul: {a.signature} cannot be multiplied by {b.signature}")
    dtype = result_type("matmul", [a, b])
    dtype = dtype if preferred_element_type is None else as_dtype(preferred_element_type)
    if isinstance(a.shape[-1], int):  # so that a length of 1 is checked, and not stretched
        b = _with_extent(b, summed, a.shape[-1])
    else:
        a = _with_extent(a, a.ndim - 1, b.shape[summed])
    left, right = (convert(convert(x, dtype), widened(dtype)) for x in (a, b))
    if b.ndim > 1:
        left = expand_dims(left, -1)
        right = expand_dims(right, -3) if a.ndim > 1 else right
    total = reduce("or" if dtype == BOOL else "add", left * right, -2 if b.ndim > 1 else -1)
    return convert(total, dtype)


def _with_extent(x: TensorView, axis: int, extent: Any) -> TensorView:
    return broadcast_in_dim(x, (*x.shape[:axis], extent, *x.shape[axis + 1 :]), range(x.ndim))
