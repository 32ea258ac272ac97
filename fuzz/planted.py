"""Plants faults in a copy of the compiler, one at a time, to show that random programs find them.

The proofs are off, since they would catch several before any kernel ran.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks import offline
from fusedsl.backends.cpu.host import host
from fuzz.gpus import runs_machine_code

ROOT = Path(__file__).parent.parent
MOST_PROGRAMS = 3000


class Fault(NamedTuple):
    file: str  # from the folder of the package `fusedsl`
    right: str
    wrong: str
    backend: str = "cpu"
    needs: str | None = None  # what it takes for the fault to do harm: a key of `CONDITIONS`
    in_loops: bool = False  # only programs with loops are tried


CONDITIONS = {
    "AVX-512": lambda: "avx512bw" in host().features,
    "jax 0.10": lambda: jax.__version_info__[:2] == (0, 10),
    "machine code": runs_machine_code,  # the interpreter runs a kernel as it was lowered
}
_MOSAIC = "backends/mosaic"
_SEQUENTIAL = "kernel/sequential"
_PRIMITIVES = "../primitives/fusedsl_primitives"


FAULTS = {
    "a load without its mask": Fault(
        "backends/cpu/codegen/memory.py",
        "mask = self.indices.mask(load.predicate, chunk)",
        "mask = True",
    ),
    "a store without its mask": Fault(
        "backends/cpu/codegen/memory.py",
        "mask = self.indices.mask(store.predicate, chunk)",
        "mask = True",
    ),
    "a reduction that counts masked lanes": Fault(
        "kernel/lowering/accumulation.py", "holds(counted)", "holds(Predicate(()))", "mosaic"
    ),
    "a loop that ends one early": Fault("kernel/nodes.py", "rest // -step + 1", "rest // -step"),
    "a clamp that is off by one": Fault(
        "analysis/inlining.py", "min(extent - 1, cast", "min(extent, cast"
    ),
    "zero as the identity of max": Fault(
        "ir/monoids.py", '("max", dtypes.lowest)', '("max", lambda dtype: 0)'
    ),
    "no check for write after read": Fault(
        "analysis/legality.py", "not never_equal(read.coordinates, writer.element)", "False"
    ),
    "a donated array that is overwritten without proof": Fault(
        "kernel/aliasing.py", "holds(is_same_iteration if is_earlier else NEVER, collide)", "True"
    ),
    "scratch that is reused too soon": Fault(
        "kernel/allocation.py", "last_use[buffer] > place", "last_use[buffer] > place + 1"
    ),
    "x + 0.0 simplified to x": Fault(
        "ir/folding.py", "(not is_float or bool(np.signbit(value)))", "True"
    ),
    "a half that is not rounded": Fault(
        "backends/cpu/elementwise.py",
        "round_to_half(result, dtype, short_nans=True)",
        "result.view(dtype)",
    ),
    "a sum that is not rescaled": Fault(
        "ir/online.py",
        "b = self._rescale_sums(do, behind, extremum, carried)",
        "b = behind[self._first_sum :]",
    ),
    "argmax that passes over NaN": Fault(
        "ir/monoids.py", 'do.compute("ne", value, value)', 'do.compute("eq", value, best)', "mosaic"
    ),
    "a narrow store at the wide type": Fault(
        "backends/cpu/codegen/masked.py", "own = _opaque_booleans(own)", "pass", needs="AVX-512"
    ),
    "a swap of carries, one after the other": Fault(
        f"{_SEQUENTIAL}/bodies.py", "Array) and home in moved:", "Array) and False:", in_loops=True
    ),
    "a carry that is overwritten while its old value is needed": Fault(
        f"{_SEQUENTIAL}/bodies.py", "not self.readers[tensor] and ", "", in_loops=True
    ),
    "a carry that is overwritten while its neighbours are read": Fault(
        f"{_SEQUENTIAL}/bodies.py", "set()) <= paths", "set()) is not None", in_loops=True
    ),
    "a carry that keeps its first value in a register": Fault(
        f"{_SEQUENTIAL}/arrays.py",
        "array.level = level\n        array.forget()",
        "array.level = level",
        in_loops=True,
    ),
    "a carry of which every program adds the first value": Fault(
        "loops/independence.py",
        "(literal is not None and literal.value == 0)",
        "edge.expr is None",
        in_loops=True,
    ),
    "a carry of a finished lane that goes on": Fault(
        "loops/rewrites.py", "new, old) for new", "new, new) for new", in_loops=True
    ),
    "a while loop that ends with its first lane": Fault(
        f"{_SEQUENTIAL}/nests.py", '("or", BOOL)', '("and", BOOL)', in_loops=True
    ),
    "a reversed scan that runs forward": Fault(
        f"{_SEQUENTIAL}/bodies.py", "if scan.reverse else", "if False else", in_loops=True
    ),
    "a masked lane that enters a loop's sum": Fault(
        f"{_SEQUENTIAL}/reductions.py",
        "are_real(self.spans, at)",
        "are_real([x._replace(end=2**20) for x in self.spans], at)",
        in_loops=True,
    ),
    "a thread's store that overhangs its row": Fault(
        f"{_MOSAIC}/codegen/memory.py",
        "run.predicate & layout.is_first_copy",
        "layout.is_first_copy",
        "mosaic",
        needs="machine code",
    ),
    "no wait for a copy": Fault(
        f"{_MOSAIC}/passes/rings.py",
        "self.by_threads, later)",
        "self.by_threads, later + 1)",
        "mosaic",
        needs="machine code",
    ),
    "no wait for a box of the copy engine": Fault(
        f"{_MOSAIC}/passes/rings.py",
        "slot, turn, self._runs(iteration))",
        "slot, turn, NEVER)",
        "mosaic",
        needs="machine code",
    ),
    "no wait for a wgmma": Fault(
        f"{_MOSAIC}/passes/synchronize.py",
        "len(running) - count)",
        "len(running) - count + 1)",
        "mosaic",
        needs="machine code",
    ),
    "no barrier between a store and a load": Fault(
        f"{_MOSAIC}/passes/synchronize.py",
        "(a.is_store or b.is_store)",
        "a.is_store",
        "mosaic",
        needs="machine code",
    ),
    "no barrier between two iterations": Fault(
        f"{_MOSAIC}/passes/synchronize.py",
        "while isinstance(statement, ForLoop) and not after <= pending:",
        "while False:",
        "mosaic",
        needs="machine code",
    ),
    "no proxy fence before a wgmma": Fault(
        f"{_MOSAIC}/passes/synchronize.py",
        "extra.Barrier(_needs_fence(pending, kernel))",
        "extra.Barrier(False)",
        "mosaic",
        needs="machine code",
    ),
    # Each leaves out the fences only where the program itself has no reshape to blame: around
    # elementwise code, in the loop body that has the large carry's `tanh`, and after a reduction.
    "an update after a result with unit axes": Fault(
        f"{_PRIMITIVES}/lowering.py",
        "run_between_fences(program, *plain)",
        "program(*plain) if len({x.aval.shape for e in flat.eqns for x in (*e.invars, *e.outvars)}"
        " - {()}) == 1 else run_between_fences(program, *plain)",
        needs="jax 0.10",
    ),
    "an update in an unrolled loop": Fault(
        f"{_PRIMITIVES}/fences.py",
        "at_risk = _updates_at_risk(jaxpr)",
        "at_risk = {} if 'tanh' in str(jaxpr) and not any(word in str(jaxpr) for word in "
        "('reshape', 'squeeze', 'reduce', 'transpose')) else _updates_at_risk(jaxpr)",
        needs="jax 0.10",
    ),
    "an update after a reshape of XLA's own": Fault(
        f"{_PRIMITIVES}/fences.py",
        "if _is_fill(eqn)}",
        "if _is_fill(eqn) or eqn.primitive.name.startswith('reduce_')}",
        needs="jax 0.10",
    ),
    "slices that XLA may merge": Fault(
        f"{_PRIMITIVES}/slices.py", "jax.__version_info__ < (0, 12, 1)", "False", needs="jax 0.10"
    ),
}


def planted(fault: Fault) -> str:
    source = (ROOT / "fusedsl" / fault.file).read_text()
    if source.count(fault.right) != 1:
        raise ValueError(f"{fault.file} must have {fault.right!r} exactly once")
    return source.replace(fault.right, fault.wrong)


def found_by(fault: Fault) -> str | None:
    """The first seed that fails, and how."""
    with tempfile.TemporaryDirectory() as folder:
        for package in ("fusedsl", "primitives"):
            shutil.copytree(ROOT / package, Path(folder, package))
        Path(folder, "fusedsl", fault.file).write_text(planted(fault))
        path = os.pathsep.join(map(str, [folder, Path(folder, "primitives"), ROOT]))
        flags = f"--count {MOST_PROGRAMS} --backend {fault.backend} --first-failure --no-shrinking"
        run = subprocess.run(
            [sys.executable, "-m", "fuzz", *flags.split(), *["--loops"] * fault.in_loops],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path, "FUSEDSL_PROVE": "0"},
            capture_output=True,
            text=True,
        )
    found = re.search(r"^Seed .*", run.stdout, re.MULTILINE)
    return found and found[0]


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz.planted", description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="only the faults with these words")
    offline.keep_to_cpu_without_a_card()
    words, missed = parser.parse_args().words, 0
    for name, fault in FAULTS.items():
        if words not in f"{name}{' in loops' * fault.in_loops}":
            continue
        if fault.needs and not CONDITIONS[fault.needs]():
            print(f"{name}: does no harm without {fault.needs}")
        else:
            found = found_by(fault)
            print(f"{name}: {found or 'NOT FOUND'}", flush=True)
            missed += not found
    return missed


if __name__ == "__main__":
    sys.exit(main())
