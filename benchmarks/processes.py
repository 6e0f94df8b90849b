"""Installing the peers, and timing one whole process on chosen cores. Linux only.

Each peer gets an environment of its own in `.peers`. To use one that has them all, name it in the variable `PEERS`.
"""

import csv
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from runners.job import Job

HERE = Path(__file__).resolve().parent
WARM_CACHE = HERE / ".runs" / "cache"
_MUJOCO = f"gymnasium[mujoco]=={version('gymnasium')}"
PEERS = {
    "sb3": ["stable-baselines3==2.9.2", "torch==2.13.0", _MUJOCO],
    "sbx": ["sbx-rl==0.28.0", "stable-baselines3==2.9.2", "torch==2.13.0", _MUJOCO, f"jax=={version('jax')}"],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", "six", *(f"{name}=={version(name)}" for name in ("jax", "ml-dtypes"))],
}
PEERS["suite"] = [*PEERS["sbx"], "gymnasium[box2d]", "popgym==1.0.7", "shimmy[dm-control]==2.1.0"]


def python_for(library: str) -> Path:
    """The interpreter that has `library`. A peer is installed, once, into an environment of its own."""
    if library not in PEERS:
        return Path(sys.executable)
    if "PEERS" in os.environ:
        return Path(os.environ["PEERS"], "bin", "python")
    folder, wanted = HERE / ".peers" / library, " ".join(PEERS[library])
    python, receipt = folder / "bin" / "python", folder / "installed.txt"
    if not receipt.exists() or receipt.read_text() != wanted:
        print(f"installing {wanted}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS[library]], check=True)
        receipt.write_text(wanted)
    return python


def envpool_folder() -> Path:
    """A folder for `PYTHONPATH` that has EnvPool, which is installed there once."""
    # Under any other name, upswing would take its files for the user's own, and track them all.
    folder = Path(os.environ.get("PEERS", HERE / ".peers"), "envpool", "site-packages")
    if not folder.exists():
        wanted = ["envpool==1.2.5", *(f"{name}=={version(name)}" for name in ("numpy", "gymnasium"))]
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, *wanted], check=True)
    return folder


def time_process(command: list[Any], cores: int = 1, cold: bool = False, paths: Sequence[Path] = ()) -> dict[str, Any]:
    """Run in a scratch folder. A cold run has an empty compilation cache, and a warm one shares a lasting one."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache") if cold else WARM_CACHE
        variables = {
            "XDG_CACHE_HOME": str(cache),
            "JAX_COMPILATION_CACHE_DIR": str(cache),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "MPLCONFIGDIR": str(WARM_CACHE / "matplotlib"),
            "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, paths), os.environ.get("PYTHONPATH")])),
            # An installed package has its bytecode, so a checkout may write its own.
            "PYTHONDONTWRITEBYTECODE": "",
        }
        with Path(scratch, "out").open("w+") as out, Path(scratch, "err").open("w+") as err:
            began, started = time.time(), time.perf_counter()
            process = subprocess.Popen(
                command,
                cwd=scratch,
                stdout=out,
                stderr=err,
                env=os.environ | variables,
                preexec_fn=lambda: os.sched_setaffinity(0, allowed),
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - started, status
        if status:
            raise RuntimeError(f"{command} failed:\n{Path(scratch, 'err').read_text()}")
        result = {"seconds": seconds, "megabytes": usage.ru_maxrss / 1024, "output": Path(scratch, "out").read_text()}
        for policy in Path(scratch).glob("runs/*/policy.safetensors"):
            result["saved_after"] = policy.stat().st_mtime - began
            result |= _read_run(policy.parent)
        return result | {"cpu_seconds": usage.ru_utime + usage.ru_stime}


def _read_run(folder: Path) -> dict[str, Any]:
    summary = json.loads((folder / "summary.json").read_text())
    with (folder / "metrics.csv").open() as file:
        updates = sum(float(row.get("gradient_steps") or 0) for row in csv.DictReader(file))
    training = sum(summary["seconds"][part] for part in ("env", "acting", "learning"))
    counts = {name: summary.get(name, math.nan) for name in ("score", "steps", "simulator_steps")}
    return counts | {"updates": updates, "steps_per_second": summary["steps"] / training}


def time_job(library: str, job: Job, cores: int = 1, cold: bool = False, python: Any = None) -> dict[str, Any]:
    script = HERE / "runners" / f"run_{library}.py"
    result = time_process([python or python_for(library), script, json.dumps(job._asdict())], cores, cold)
    return checked(result | json.loads(result["output"].splitlines()[-1]), job)


def checked(result: dict[str, Any], job: Job) -> dict[str, Any]:
    """Refuse a run that did other work than it was given. A vector env's resets cost it a few steps."""
    steps = job.steps if job.target is None else result["steps"]
    if result["updates"] != job.updates_for(steps) or not steps - job.rollout < result["steps"] <= steps:
        raise RuntimeError(f"A run did other work than it was given: {result} for {job}")
    return result


def time_command(*words: Any, cores: int, cold: bool = False, paths: Sequence[Path] = ()) -> dict[str, Any]:
    """Time `upswing WORDS`. `paths` go first on its `PYTHONPATH`, and so may hold another version of upswing."""
    return time_process([python_for("upswing"), "-m", "upswing", *map(str, words)], cores, cold, paths)
