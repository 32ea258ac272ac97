"""Libraries that do not import under every JAX that the tests run on."""

import importlib

import jax


def why_no_nnx():
    """Give the reason to skip what needs Flax NNX, or None. Under older JAX it has to import."""
    try:
        importlib.import_module("flax.nnx")
    except ImportError as error:
        if jax.__version_info__ < (0, 12, 2):
            raise
        return f"flax.nnx does not import under jax {jax.__version__}: {error}"
    return None
