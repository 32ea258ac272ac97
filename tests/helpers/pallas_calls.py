"""Pallas calls around the GPU's elementwise rules, with no compiler in between."""

import jax
from jax.experimental import pallas as pl

from fusedsl.backends.triton import elementwise as triton_rules


def triton_parameters():
    from jax.experimental.pallas import triton

    return triton.CompilerParams()


def kernel(function, interpret):
    """A Pallas call of `function`, which maps a tree of values to a list of them."""

    def call(arguments):
        def body(inputs, *outputs):
            results = function(jax.tree.map(lambda ref: ref[...], inputs))
            for ref, result in zip(outputs, results, strict=True):
                ref[...] = result

        shapes = [
            jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.eval_shape(function, arguments)
        ]
        parameters = None if interpret else triton_parameters()
        return pl.pallas_call(body, shapes, interpret=interpret, compiler_params=parameters)(
            arguments
        )

    return jax.jit(call)


def kernel_of_cases(chosen, interpret):
    def function(arguments):
        pairs = zip(chosen, arguments, strict=True)
        return [
            triton_rules.apply(case.operation, values, case.result, interpret)
            for case, values in pairs
        ]

    return kernel(function, interpret)
