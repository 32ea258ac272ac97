"""The schema of saved files agrees with the classes that it saves, and with the stored samples."""

import re
from dataclasses import dataclass, fields
from typing import get_type_hints

import pytest
from jax import lax

from fusedsl import Fusion, MapFusion
from fusedsl.ir.serialize import load, schema
from fusedsl.schedule.steps import STEPS, apply_steps
from tests.helpers.json_mutants import SAVED

RECORDS = schema.EXPRS | schema.VIEWS | schema.MONOIDS | schema.FRAMES


def arguments_of(cls):
    return {field.name for field in fields(cls) if field.init and field.compare}


@pytest.mark.parametrize("tag", RECORDS)
def test_a_record_has_each_field_of_its_class_and_a_reader_for_it(tag):
    record = RECORDS[tag]
    assert set(map(record.field, record.keys)) == arguments_of(record.cls)
    assert set(record.keys.values()) <= load._Loader({"name": "any"}).readers.keys()


def test_each_step_has_the_fields_and_types_of_its_entry():
    found = {name: get_type_hints(step) | {"tensor": str} for name, step in STEPS.items()}
    for hints in found.values():
        hints.pop("nests", None)
        hints.pop("return")
    assert found == schema.STEPS


def test_map_fusion_and_gather_have_the_fields_of_their_entries():
    assert arguments_of(MapFusion) == {*schema.MAP_FUSION_TENSORS, *schema.MAP_FUSION_OPTIONS}
    assert set(lax.GatherDimensionNumbers._fields) == set(schema.GATHER_DIMENSIONS)


@pytest.mark.parametrize(
    "name", ["fusion_v1", "scheduled_v1", "scheduled_v2", "unrolled_v2", "loops_v3"]
)
def test_a_sample_is_written_back_byte_for_byte(name):
    text = (SAVED / f"{name}.json").read_text()
    assert Fusion.from_json(text).to_json() == re.sub(r'"version": \d', '"version": 3', text)


def test_a_map_fusion_is_written_back_byte_for_byte():
    text = (SAVED / "map_fusion_v1.json").read_text().strip()
    fusion = Fusion.from_json((SAVED / "unrolled_v2.json").read_text())
    assert MapFusion.from_json(text, fusion).to_json() == text


def test_renamed_and_reordered_fields_change_nothing_that_is_saved(monkeypatch):
    @dataclass
    class Broadcast:
        dimensions: tuple
        shape: tuple

    record = schema.VIEWS["broadcast"]._replace(cls=Broadcast, renamed={"axes": "dimensions"})
    saved = [("shape", (3, 4)), ("axes", (1,))]
    assert record.build(dict(saved)) == Broadcast((1,), (3, 4))
    assert list(record.values_of(Broadcast((1,), (3, 4))).items()) == saved

    def split(nests, tensor, inner, factor, axis):
        taken.append((tensor.name, inner, factor, axis))

    taken, fusion = [], Fusion()
    monkeypatch.setitem(STEPS, "split", split)
    fusion.input((16,), "float32")
    apply_steps([("split", "T0", 0, 8, True)], fusion)
    assert taken == [("T0", True, 8, 0)]
