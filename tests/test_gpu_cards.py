"""What a card minds and an interpreter does not."""

import jax.numpy as jnp
import pytest

from checking import shaped
from fusedsl import Fusion, FusionGuard, fuse
from fusedsl.backends.mosaic.coverage import legalize
from fusedsl.errors import Refusal
from fusedsl_primitives import Card
from kernels import kernels_of


@pytest.mark.parametrize(("columns", "is_aliased"), [(128, False), (1, True)])
def test_what_several_warps_load_is_not_overwritten(columns, is_aliased):
    """Triton has each warp load `x` for its rows of `m`, while the first one stores `y`."""
    with FusionGuard(Fusion()) as fusion:
        x, m = fusion.input((16,), "float32"), fusion.input((16, columns), "float32")
        y = x + 1
        fusion.output(m * y[:, None])
        fusion.output(y)
        fusion.alias(y, x)
    fused = fuse(fusion, backend="triton", interpret=True, strict=True)
    [kernel] = kernels_of(fused, shaped((16,)), shaped((16, columns)))
    assert bool(kernel.aliases) == is_aliased


@pytest.mark.parametrize(
    ("capability", "taken"),
    [("9.0", [True, True]), ("10.0", [True, False])],
)
def test_mosaic_multiplies_only_on_cards_with_wgmma(capability, taken):
    x = shaped((128, 128), "bfloat16")
    kernels = [
        kernels_of(fuse(fn, backend="mosaic", interpret=True, strict=True), x)[0]
        for fn in (lambda x: x + x, lambda x: jnp.dot(x, x))
    ]
    card = Card("a card", capability)
    assert [not isinstance(legalize(kernel, card), Refusal) for kernel in kernels] == taken
