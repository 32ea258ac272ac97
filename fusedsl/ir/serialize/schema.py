"""The saved formats: every tag and key of a file, in the order in which they are written.

Saving and loading both follow these tables, and take no name or order from a Python class.
Files outlive this code: a tag or a key may be added, with a new version, but never changed.
If you rename a field of a class, keep its key, and enter the new name in the record's `renamed`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fusedsl.ir import control_flow, matmul, monoids, nodes, online, views


class Record(NamedTuple):
    """How one class is saved: as `{"kind": tag, key: value, ...}`."""

    cls: type
    keys: Mapping[str, str]  # each with the type of its value, for which load.py has a reader
    renamed: Mapping[str, str] = {}  # from a key to its field, where their names differ

    def field(self, key: str) -> str:
        return self.renamed.get(key, key)

    def values_of(self, instance: Any) -> dict[str, Any]:
        return {key: getattr(instance, self.field(key)) for key in self.keys}

    def build(self, values: Mapping[str, Any]) -> Any:
        return self.cls(**{self.field(key): value for key, value in values.items()})


def _record(cls: type, renamed: Mapping[str, str] | None = None, **keys: str) -> Record:
    return Record(cls, keys, renamed or {})


FORMAT, VERSION = "fusedsl.Fusion", 3
HEAD = ("format", "version", "name", "inputs", "outputs")  # one line for each
SECTIONS = ("statements", "aliases", "assumptions", "schedule")  # one line for each entry
BODY = ("name", "inputs", "outputs", "statements", "assumptions")  # the keys of a region's body

# The statements that are no expression. These keys follow "kind" and "name".
DECLARATIONS = {
    "size": (),
    "argument": ("source",),
    "formula": ("formula",),
    "input": ("shape", "dtype"),
}

_BODIES = {"bodies": "subgraphs"}
_LOOP = _BODIES | {"invariants": "num_invariants", "carries": "num_carries"}

# An expression also has the key "outputs", after "kind", for the names of its results.
EXPRS = {
    "full": _record(nodes.FullOp, inputs="tensors", literal="literal", shape="shape"),
    "extent": _record(
        nodes.ExtentOp, inputs="tensors", extent="number", shape="shape", dtype="dtype"
    ),
    "iota": _record(nodes.IotaOp, inputs="tensors", shape="shape", axis="int", dtype="dtype"),
    "elementwise": _record(nodes.ElementwiseOp, inputs="tensors", operation="str", dtype="dtype"),
    "complex": _record(nodes.ComplexOp, inputs="tensors"),
    "part": _record(nodes.PartOp, inputs="tensors", part="str"),
    "view": _record(nodes.ViewOp, inputs="tensors", view="view"),
    "reduction": _record(nodes.ReductionOp, inputs="tensors", monoid="monoid", axes="ints"),
    "scan": _record(
        control_flow.ScanOp,
        _LOOP,
        inputs="tensors",
        invariants="int",
        carries="int",
        length="extent",
        reverse="bool",
        bodies="bodies",
    ),
    "while": _record(
        control_flow.WhileOp,
        _LOOP,
        inputs="tensors",
        invariants="int",
        carries="int",
        bodies="bodies",
    ),
    "switch": _record(control_flow.SwitchOp, _BODIES, inputs="tensors", bodies="bodies"),
}
VIEWS = {
    "copy": _record(views.Copy),
    "broadcast": _record(views.Broadcast, shape="shape", axes="ints"),
    "reshape": _record(views.Reshape, shape="shape"),
    "transpose": _record(views.Transpose, permutation="ints"),
    "slice": _record(views.Slice, starts="shape", stops="shape", strides="ints"),
    "flip": _record(views.Flip, axes="ints"),
    "pad": _record(views.Pad, widths="ints by axis"),
    "concatenate": _record(views.Concatenate, axis="int"),
    "window": _record(views.Window, sizes="ints", strides="ints", dilations="ints"),
    "dynamic_slice": _record(views.DynamicSlice, batch_axes="ints", shape="shape"),
    "update": _record(views.Update, batch_axes="ints"),
    "gather": _record(views.Gather, dimensions="gather dimensions", slice_sizes="ints"),
}
MONOIDS = {
    "plain": _record(monoids.BinaryReduction, operation="str", dtype="dtype"),
    "unrolled": _record(monoids.Unrolled, operation="str", dtype="dtype"),
    "position": _record(monoids.ArgExtremum, operation="str", dtype="dtype", index_dtype="dtype"),
    "welford": _record(monoids.Welford, dtype="dtype"),
    "grouped": _record(monoids.Grouped, members="monoids"),
    "dot": _record(matmul.Dot, dtype="dtype", precision="str"),
    "rescaled": _record(
        online.OnlineReduction,
        frame="frame",
        dtype="dtype",
        types="dtypes",
        carried="int",
        terms="formulas",
        repairs="repairs",
        product="monoid or null",
    ),
}
FRAMES = {"frame": _record(online.Frame, extremum="str", relation="str")}

# Saved as a list of these fields of `lax.GatherDimensionNumbers`.
GATHER_DIMENSIONS = (
    "offset_dims",
    "collapsed_slice_dims",
    "start_index_map",
    "operand_batching_dims",
    "start_indices_batching_dims",
)

# A step of schedule/steps.py is saved as a list: its name, then these fields, without their names.
STEPS: dict[str, dict[str, Any]] = {
    "stage": {"tensor": str},
    "split": {"tensor": str, "axis": int, "factor": int, "inner": bool},
    "merge": {"tensor": str, "axis": int},
    "swizzle": {"tensor": str, "axis": int, "kind": str},
    "reorder": {"tensor": str, "order": tuple[int, ...]},
    "parallelize": {"tensor": str, "axis": int, "kind": str},
    "compute_with": {"tensor": str, "other": str, "depth": int},
    "compute_at": {"tensor": str, "other": str, "depth": int},
    "cache_after": {"tensor": str},
    "cache_before": {"tensor": str},
    "rfactor": {"tensor": str, "axes": tuple[int, ...]},
    "fuse_maps": {"tensor": str, "other": str, "how": str, "depth": int, "order": tuple[int, ...]},
}

# A MapFusion is one object: "format", "version", two tensors' names and two booleans. Its keys are
# also its arguments, which are public and so keep their names.
MAP_FUSION_FORMAT, MAP_FUSION_VERSION = "fusedsl.MapFusion", 1
MAP_FUSION_TENSORS = ("producer", "consumer")
MAP_FUSION_OPTIONS = ("hoist_initialization", "only_consumer_into_producer")
