"""What takes several processes: the persistent cache, exported functions, and `jax.distributed`.

Run as a script, this file plays the role that its first argument names.
"""

import json
import socket
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.workloads import layer_norm, standardize
from fusedsl import FusionError, fuse
from tests.helpers.processes import finish, start
from tests.helpers.replay_compiler import assert_trees_close

ROWS, COLUMNS = 264, 67


def array(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


ARGS = array(ROWS, COLUMNS), array(COLUMNS), array(COLUMNS) / 2


def loss(params, x):
    hidden = jax.nn.gelu(standardize(x @ params["w"], 0) * params["scale"])
    return jnp.square(layer_norm(hidden, params["scale"], params["bias"]) - x).mean()


def train(wrap, devices):
    mesh = jax.sharding.Mesh(devices, "batch")

    def put(x, spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    def step(params, x):
        value, gradients = jax.value_and_grad(wrap(loss))(params, x)
        return jax.tree.map(lambda p, g: p - 0.5 * g, params, gradients), value

    params = {"w": array(COLUMNS, COLUMNS) / 8, "scale": ARGS[1], "bias": ARGS[2]}
    params, x = jax.tree.map(lambda p: put(p, jax.P()), params), put(ARGS[0], jax.P("batch"))
    compiled, losses = jax.jit(step).lower(params, x).compile(), []
    for _ in range(4):
        params, value = compiled(params, x)
        losses.append(float(value))
    return losses, compiled.as_text()


def worker(address, number):
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
    losses, text = train(fuse, jax.devices())
    assert jax.process_count() == 2 and "fusedsl_loss" in text and "all-gather" not in text
    assert f"[{ROWS},{COLUMNS}]" not in text
    jax.distributed.shutdown()
    return losses


def cached(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_raise_persistent_cache_errors", True)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
    losses, text = train(fuse, jax.devices())
    assert "fusedsl_loss" in text
    return {
        "losses": losses,
        "hits": events.count("cache_hits"),
        "misses": events.count("cache_misses"),
    }


def save(path, strict):
    layer = jax.jit(fuse(layer_norm, strict=strict == "True"))
    exported = jax.export.export(layer, platforms=["cpu"])(*ARGS)
    Path(path).write_bytes(exported.serialize())
    return "custom_call @fusedsl_" in exported.mlir_module()


def load(path, lower_first):
    if lower_first == "True":
        jax.jit(fuse(layer_norm, strict=True)).lower(*ARGS)
    exported = jax.export.deserialize(bytearray(Path(path).read_bytes()))
    assert_trees_close(exported.call(*ARGS), layer_norm(*map(jnp.asarray, ARGS)))
    return "loaded"


def answers(*processes):
    return [json.loads(output.split("answer:")[1].splitlines()[0]) for output in finish(*processes)]


@pytest.mark.long("starts several processes")
def test_two_processes_train_as_one(cpu):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    first, second = answers(*(start(__file__, "worker", address, number) for number in (0, 1)))
    assert first == second
    assert first[-1] < first[0]
    np.testing.assert_allclose(first, train(lambda f: f, jax.devices("cpu")[:1])[0], rtol=1e-5)


@pytest.mark.long("starts several processes")
def test_a_second_process_finds_its_program_in_the_persistent_cache(tmp_path):
    (first,) = answers(start(__file__, "cached", tmp_path, PYTHONHASHSEED="1"))
    (second,) = answers(start(__file__, "cached", tmp_path, PYTHONHASHSEED="2"))
    assert (first["hits"], second["misses"], second["hits"]) == (0, 0, first["misses"])
    assert first["losses"] == second["losses"]


@pytest.mark.long("starts several processes")
def test_a_sharded_program_is_compiled_afresh_beside_the_persistent_cache(tmp_path):
    first, second = (answers(start(__file__, "cached", tmp_path, devices=2))[0] for _ in range(2))
    assert second["misses"] == 1
    assert first["losses"] == second["losses"]


@pytest.mark.long("starts several processes")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_function_loads_in_another_process(strict, tmp_path):
    """Neither is this process, which schedules for a fixed machine and not for its own."""
    assert answers(start(__file__, "save", tmp_path / "exported", strict)) == [strict]
    assert answers(start(__file__, "load", tmp_path / "exported", strict)) == ["loaded"]


def test_exporting_symbolic_shapes_and_gradients():
    def exported(**options):
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"rows, {COLUMNS}"), np.float32)
        gradient = jax.grad(lambda *args: jnp.sin(fuse(layer_norm, **options)(*args)).sum())
        return jax.export.export(jax.jit(gradient))(x, *ARGS[1:])

    expected = jax.grad(lambda *args: jnp.sin(layer_norm(*args)).sum())(*ARGS)
    assert_trees_close(exported().call(*ARGS), expected)
    with pytest.raises(FusionError, match="export it without strict"):
        exported(strict=True)


if __name__ == "__main__":
    role = {"worker": worker, "cached": cached, "save": save, "load": load}[sys.argv[1]]
    print("answer:" + json.dumps(role(*sys.argv[2:])))
