"""Running Python in a new process, for what JAX settles once: its devices and its caches."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start(*arguments, devices=1, **variables):
    path = os.pathsep.join(str(ROOT / folder) for folder in (".", "primitives"))
    settings = {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | settings | variables,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes, timeout=600):
    """What each printed. None outlives the call, and all must succeed."""
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for process, output in zip(processes, outputs, strict=True):
        assert process.returncode == 0, output
    return outputs


def files_in(folder):
    """What processes have left there, at any depth."""
    return sorted(path for path in folder.rglob("*") if path.is_file())


def run_capped(script, seconds=120, gigabytes=4):
    """Run `script` in a process that is killed past that much processor time, or memory."""
    caps = {"RLIMIT_CPU": seconds, "RLIMIT_DATA": gigabytes << 30}
    lines = [f"resource.setrlimit(resource.{name}, ({n}, {n}))" for name, n in caps.items()]
    return finish(start("-c", "\n".join(["import resource", *lines, script])), timeout=4 * seconds)
