"""Splitting a Fusion's complex inputs and outputs, since kernels take only real buffers.

So `f(z: complex64) -> complex64` is compiled as `f(z_real, z_imag) -> (float32, float32)`.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from fusedsl.frontend.calling import verified_copy, with_signature_of
from fusedsl.ir.dtypes import COMPLEX, PART_OF
from fusedsl.ir.edit.attributes import substitute
from fusedsl.ir.edit.cloner import Copier
from fusedsl.ir.extent import Scalar
from fusedsl.ir.fusion import Expr, Fusion, TensorType
from fusedsl.ir.nodes import ComplexOp, PartOp
from fusedsl.ir.tensor import TensorView
from fusedsl.ops.views import Parts


def has_complex_ends(fusion: Fusion) -> bool:
    return any(tensor.dtype in COMPLEX for tensor in (*fusion.inputs, *fusion.outputs))


def call_on_parts(fusion: Fusion, compile_: Callable[[Fusion], Any]) -> Callable[..., Any]:
    """Return the function of `fusion`, which calls what `compile_` makes of its real form."""
    fusion = verified_copy(fusion)
    compiled = compile_(_Splitter(fusion).copy_all())

    def run(arguments: list[Any], arrays: list[Any]) -> list[Any]:
        reals = []
        for given, array in zip(arguments, arrays, strict=True):
            reals += [array.real, array.imag] if array.dtype in COMPLEX else [given]
        rest = iter(jax.tree.leaves(compiled(*reals)))
        return [
            lax.complex(next(rest), next(rest)) if tensor.dtype in COMPLEX else next(rest)
            for tensor in fusion.outputs
        ]

    return with_signature_of(fusion, run)


class _Splitter(Copier):
    """Copies a Fusion, and maps each complex tensor to its Parts. Real tensors keep their names."""

    def copy_scalar(self, old: Scalar) -> None:
        if old.kind is not complex:  # whatever uses a complex scalar reads the parts of its source
            super().copy_scalar(old)

    def copy_input(self, old: TensorView) -> None:
        if old.dtype not in COMPLEX:
            return super().copy_input(old)
        type_ = TensorType(substitute(old.shape, self.counterpart), PART_OF[old.dtype])
        self.moved[old] = Parts(TensorView(self.fusion, type_), TensorView(self.fusion, type_))
        for part, tensor in self.moved[old]._asdict().items():
            tensor.name = f"{old.name}_{part}"

    def copy_expr(self, old: Expr, new: Expr) -> None:
        if isinstance(new, ComplexOp):
            self.moved[old.output] = Parts(*new.inputs)
        elif isinstance(new, PartOp):
            self.moved[old.output] = getattr(new.inputs[0], new.part)
        else:
            super().copy_expr(old, new)

    def finish(self) -> Fusion:
        new = super().finish()
        inputs, outputs = _flat_positions(new.inputs), _flat_positions(new.outputs)
        new.aliases = {outputs[result]: inputs[at] for result, at in new.aliases.items()}
        new.inputs, new.outputs = jax.tree.leaves(new.inputs), jax.tree.leaves(new.outputs)
        return new


def _flat_positions(ends: list[Any]) -> list[int]:
    """Return where each input or output starts, once each Parts counts as two tensors."""
    return [len(jax.tree.leaves(ends[:end])) for end in range(len(ends))]
