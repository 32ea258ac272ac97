"""Under a JAX that lacks something which fusedsl needs, `fuse` is a plain `jax.jit`."""

import ast
from collections import defaultdict

import pytest

from fusedsl_primitives import requirements
from tests.helpers.processes import ROOT, finish, start

# JAX's own modules are loaded before the name goes, as a JAX that never had it would load.
PROGRAM = """
import sys, warnings
import jax, jax.experimental.jet, jax.extend.core, jax.numpy as jnp, numpy as np, pytest
from jax._src.lax import slicing
from jax._src.state import discharge

{damage}
with warnings.catch_warnings(action="error"):
    from fusedsl import Fusion, FusionError, FusionGuard, FusionWarning, explain, fuse, ops

def layer(x, scale, mode):
    return {{"y": jax.nn.softmax(x * scale) if mode == "soft" and scale > 1 else x, "mode": mode}}

with FusionGuard(Fusion()) as fusion:
    fusion.output(ops.exp(fusion.input((3, 19), "float32")))
    aliased = fusion.copy()
    aliased.alias(aliased.outputs[0], aliased.inputs[0])

x = jnp.linspace(0, 1, 57).reshape(3, 19)
with warnings.catch_warnings(record=True, action="always") as caught:
    result = fuse(layer)(x, 2, mode="soft")
    np.testing.assert_allclose(result["y"], layer(x, 2, "soft")["y"], rtol=1e-6)
    assert result["mode"] == "soft"
    np.testing.assert_allclose(jax.vmap(jax.grad(fuse(jnp.sin)))(x[0]), jnp.cos(x[0]), rtol=1e-6)
    for built in (fusion, aliased):
        np.testing.assert_allclose(fuse(built)(x), jnp.exp(x), rtol=1e-6)
[warning] = caught
assert warning.category is FusionWarning and "{missing}" in str(warning.message)
assert jax.__version__ in str(warning.message)
with pytest.raises(FusionError, match="is strict.*{missing}"):
    fuse(layer, strict=True)(x, 2, "soft")
with pytest.raises(FusionError, match="{missing}"):
    explain(fuse(layer), x, 2, "soft")
with pytest.raises(ImportError, match="{missing}"):
    fusion.segment()
"""
DAMAGES = {
    "_scatter_lower": "del slicing._scatter_lower",  # which is read at import
    "discharge_state": "del discharge.discharge_state",  # and this only in a call, with a Ref
    "jax.extend.core": "sys.modules['jax.extend.core'] = None",
}


@pytest.mark.sweep("discharge_state")
@pytest.mark.parametrize("missing", DAMAGES)
def test_fuse_is_a_plain_jit_with_one_warning(missing):
    finish(start("-c", PROGRAM.format(damage=DAMAGES[missing], missing=missing)))


def is_unstable(module):
    """Pallas is left out, since only the GPU back ends need it."""
    is_for_gpus = "pallas" in module or "mosaic" in module
    return module.startswith(("jax._src", "jax.experimental", "jax.extend")) and not is_for_gpus


def names_read_late(path):
    """Yield the modules and names that a file reads, and that importing the primitive would not."""
    nodes, modules = list(ast.walk(ast.parse(path.read_text("utf-8")))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            for name in (x for x in node.names if is_unstable(f"{node.module}.{x.name}")):
                modules[name.asname or name.name] = f"{node.module}.{name.name}"
                if path.is_relative_to(ROOT / "fusedsl"):
                    yield node.module, name.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield modules[node.value.id], node.attr


def test_every_unstable_name_is_looked_for_at_import():
    files = [*(ROOT / "fusedsl").rglob("*.py"), *(ROOT / "primitives").rglob("*.py")]
    read = defaultdict(set)
    for path in (x for x in files if x.name != "mosaic.py"):
        for module, name in names_read_late(path):
            read[module].add(name)
    assert {module: set(names.split()) for module, names in requirements.NAMES.items()} == read
