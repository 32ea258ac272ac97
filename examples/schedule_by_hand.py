"""Build a layer norm in the fusion language, schedule it by hand, and see the automatic steps."""

import numpy as np

from fusedsl import Fusion, FusionGuard, explain, fuse, ops


def layer_norm(by_hand: bool) -> Fusion:
    fusion = Fusion("layer_norm")
    with FusionGuard(fusion):
        x = fusion.input((None, None), "float32")
        width = x.shape[1]
        scale, bias = fusion.input((width,), "float32"), fusion.input((width,), "float32")
        total = ops.sum(x, axis=1)
        centered = x - ops.expand_dims(total / width, 1)
        squares = ops.sum(centered * centered, axis=1)
        out = centered * ops.expand_dims(ops.rsqrt(squares / width + 1e-5), 1) * scale + bias
        fusion.output(out)

    if by_hand:
        # [rows, columns] becomes [programs, rows of a program, steps along a row, 4, 16 lanes].
        out.split(1, 16).split(1, 4).split(0, 256)
        out.parallelize(0, "grid").parallelize(3, "unroll").parallelize(4, "vectorize")
        out.spread_transforms()  # the two sums get the same loops
        total.compute_at(out, 2)  # and run row by row beside it, so that a row is read once
        squares.compute_at(out, 2)
    return fusion


def main() -> None:
    generator = np.random.default_rng(0)
    shapes = [(8192, 1024), (1024,), (1024,)]
    args = [generator.standard_normal(shape, np.float32) for shape in shapes]
    by_hand, automatic = layer_norm(by_hand=True), layer_norm(by_hand=False)

    print(f"== by hand ==\n{by_hand.schedule_text()}\n{explain(fuse(by_hand), *args)}")
    print(f"== automatic ==\n{automatic.scheduled(*args).schedule_text()}")
    np.testing.assert_allclose(fuse(by_hand)(*args), fuse(automatic)(*args), atol=1e-5)
    print("\nResults match. `python -m benchmarks.schedules` times the two.")


if __name__ == "__main__":
    main()
