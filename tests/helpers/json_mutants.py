"""Damages saved files at random. Each must be refused, or give an object that works.

`python -m tests.helpers.json_mutants COUNT [FIRST_SEED [COMPILE_EVERY]]` is the long run. It
names each
seed that fails.
"""

import collections
import copy
import functools
import json
import os
import sys
import traceback
import warnings
from pathlib import Path
from random import Random

import jax
import numpy as np

from fusedsl import Fusion, FusionError, FusionGuard, MapFusion, explain, fuse, ops
from fusedsl.api.fusions import as_function
from fusedsl.errors import InternalError
from fusedsl.ir.extent import Scalar
from fusedsl.ir.operations import OPERATIONS
from fusedsl.ir.serialize import schema
from fusedsl.ir.verifier import verify
from fusedsl.schedule.steps import STEPS

SAVED = Path(__file__).parents[1] / "saved"
NUMBERS = [-1, 0, 1, 2, 3, 7, 64, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, -(2**62), 2**63 - 1]
JUNK = [None, 2**70, 1.5, float("nan"), True, "", "\0", "\ud800", "9" * 5000, [], [0], [[]], {}]
JUNK += ["__import__('os')", "__class__", "O", "V8", "f4,f4", "e0", "T0.after", "1e999", "1_0"]
JUNK += [{"float": "1e308"}, {"float": "nan"}, {"complex": "1j"}, [1] * 100, ["*", "n0", "n0"]]
DTYPES = ["bool", "int8", "uint8", "int32", "uint32", "float16", "bfloat16", "float32", "complex64"]
WORDS = [[*schema.EXPRS], [*schema.VIEWS], [*schema.MONOIDS], [*OPERATIONS], [*STEPS], DTYPES]
WORDS += [["+", "-", "*", "/", "//", "%", "min", "max"], ["grid", "serial", "unroll", "vectorize"]]
TOKENS = [b"[", b"]", b"{", b"}", b'"', b",", b"\\", b"-", b"0", b"e9", b"\xff", b"\0", b"[" * 999]


def placed_boxes():
    """With an alias and no schedule, so it is compiled from its own statements."""
    with FusionGuard(Fusion("boxes")) as fusion:
        x, start = fusion.input((None, 6), "int32"), fusion.input((), "int32")
        box = ops.dynamic_slice(ops.pad(x, 1), [start, start], [2, 3])
        windows = ops.sliding_window_view(ops.concatenate([x[::2], x[::-1]]), 2, 1)
        fusion.output(ops.dynamic_update_slice(x, box, [start, start]), ops.argmax(windows, 1))
        fusion.alias(fusion.outputs[0], x)
    return fusion


def pair():
    with FusionGuard(Fusion("pair")) as fusion:
        x = fusion.input((4, 6), "int32")
        fusion.output((x * x) + x)
    return fusion


@functools.cache
def samples():
    """The text of each, and how often it is drawn."""
    kept = {path.stem: path.read_text() for path in SAVED.glob("*.json")}
    weights = {
        "fusion_v1": 3,
        "scheduled_v1": 3,
        "scheduled_v2": 2,
        "loops_v3": 3,
        "map_fusion_v1": 1,
    }
    return {kept[name]: weight for name, weight in weights.items()} | {placed_boxes().to_json(): 3}


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def change_an_entry(draw, document):
    found = list(places(document))
    numbers = [(node, key) for node, key in found if type(node[key]) is int and key != "version"]
    node, key = draw.choice(numbers if numbers and draw.random() < 0.4 else found)
    old, way = node[key], draw.random()
    if way < 0.1:
        node[key] = copy.deepcopy(draw.choice(JUNK))
    elif way < 0.15:
        del node[key]
    elif way < 0.25 and isinstance(node, list):
        node.insert(draw.randrange(len(node)), node.pop(key) if way < 0.2 else copy.deepcopy(old))
    elif type(old) is int:
        node[key] = draw.choice([old + 1, old - 1, draw.choice(NUMBERS)])
    elif kindred := [words for words in WORDS if old in words]:
        node[key] = draw.choice(draw.choice(kindred))
    else:
        alike = [owner[at] for owner, at in found if at == key and type(owner[at]) is type(old)]
        node[key] = copy.deepcopy(draw.choice(alike))


def change_bytes(draw, data):
    at, other = draw.randrange(len(data) + 1), draw.randrange(len(data) + 1)
    new = [b"", draw.randbytes(1), draw.choice(TOKENS), data[other : other + draw.randrange(90)]]
    return data[:at] + draw.choice(new) + data[at + draw.choice([0, 1, 1, 9, len(data)]) :]


def mutant(seed):
    """The sample, and what was made of it."""
    draw = Random(seed)
    [sample] = draw.choices(list(samples()), list(samples().values()))
    changes = range(draw.choice([1, 1, 1, 2, 3]))
    if draw.random() < 0.25:
        data = sample.encode(draw.choice(["utf-8", "utf-8", "utf-16"]))
        return sample, functools.reduce(lambda data, _: change_bytes(draw, data), changes, data)
    document = json.loads(sample)
    for _ in changes:
        change_an_entry(draw, document)
    return sample, json.dumps(document)


def arguments_of(fusion):
    def argument(tensor):
        shape = [6 if isinstance(n, Scalar) else n for n in tensor.shape]
        return jax.ShapeDtypeStruct(shape, tensor.dtype)

    return [argument(tensor) for tensor in fusion.inputs]


def check_whole(fusion):
    verify(fusion)
    again = Fusion.from_json(fusion.to_json())
    assert again == fusion == fusion.copy() and again.fingerprint() == fusion.fingerprint()
    assert fusion.to_text(transforms=True).encode() and fusion.to_dot().encode()


def check_kernels(fusion, arguments):
    """With FUSEDSL_PROVE, each is proved to stay inside its buffers."""
    explain(fuse(fusion, backend="cpu", strict=True), *arguments)


def outcome(seed, compiles=True):
    return outcome_of(*mutant(seed), compiles)


def outcome_of(sample, text, compiles=True):
    """How far the mutant got. Only a FusionError may stop it."""
    try:
        is_pair = "fusedsl.MapFusion" in sample
        loaded = MapFusion.from_json(text, pair()) if is_pair else Fusion.from_json(text)
    except FusionError:
        return "refused"
    if is_pair:
        assert MapFusion.from_json(loaded.to_json(), pair()).reason == loaded.reason
        return "loaded"
    check_whole(loaded)
    if not compiles:
        return "loaded"
    try:
        arguments = arguments_of(loaded)
        results = jax.tree.leaves(jax.eval_shape(as_function(loaded), *arguments))
        assert [(x.dtype, x.ndim) for x in results] == [(x.dtype, x.ndim) for x in loaded.outputs]
        check_kernels(loaded, arguments)
    except InternalError:
        raise
    except FusionError:
        return "refused at the call"
    return "compiled"


def main(count, first=0, compile_every=1):
    os.environ["FUSEDSL_PROVE"] = "1"
    warnings.simplefilter("error")
    np.seterr(all="ignore")
    outcomes = collections.Counter()
    for seed in range(first, first + count):
        try:
            outcomes[outcome(seed, compiles=seed % compile_every == 0)] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(f"seed {seed}:", *traceback.format_exception(error, limit=-2)[-3:], flush=True)
    print(dict(outcomes))
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
