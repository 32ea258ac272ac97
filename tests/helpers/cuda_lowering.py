"""Lowers a function for an NVIDIA card, which needs neither the card nor NVIDIA's compilers."""

import warnings

import jax


def lower_for_cuda(function, *args, card="NVIDIA H100", donated=()):
    """Returns the StableHLO. A kernel is bytecode in it, in which its PTX strings can be read."""
    device = jax.sharding.AbstractDevice(device_kind=card, num_cores=None, platform="gpu")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Triton.*deprecated", DeprecationWarning)
        traced = jax.jit(function, donate_argnums=donated).trace(*args)
        return traced.lower(lowering_platforms=("cuda",)).as_text()
