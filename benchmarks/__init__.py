"""Times fusedsl beside `jax.jit` and a plain copy. Run it with `python -m benchmarks`."""
