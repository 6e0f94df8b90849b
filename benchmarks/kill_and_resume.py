"""Kill runs with SIGKILL at random moments, resume them, and compare their bits with an unbroken run's.

    python benchmarks/kill_and_resume.py [KILLS]

Every third kill waits until a checkpoint is half written.
"""

import csv
import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

THERMOSTAT = f"{Path(__file__).resolve().parents[1] / 'examples' / 'thermostat.py'}:Thermostat"
FLAGS = shlex.split(
    "--no-preset --surrogate kl-adaptive --num-envs 4 --rollout-steps 64 --checkpoint-every 0 --no-report "
    "--eval-every 2048 --eval-episodes 2 --score-episodes 2"
)
KILLS_PER_RUN = 5


def start(*words: Any) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "upswing", *map(str, words), "--quiet"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def rows_in(folder: Path) -> int:
    metrics = folder / "metrics.csv"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def fingerprint(folder: Path) -> dict[str, Any]:
    """Everything that a run stores, but for its timings."""
    with (folder / "metrics.csv").open(newline="") as file:
        rows = [{name: cell for name, cell in row.items() if "seconds" not in name} for row in csv.DictReader(file)]
    state = {name: array.tobytes() for name, array in load_file(folder / "checkpoint.safetensors").items()}
    policies = {name: (folder / f"{name}.safetensors").read_bytes() for name in ("policy", "best")}
    return {"metrics": rows, "checkpoint": state, **policies}


def kill(process: subprocess.Popen[bytes], folder: Path, rows: int, inside_write: bool, rng: random.Random) -> bool:
    """Kill it some time after its metrics have `rows` lines. True if that left a checkpoint half written."""
    partial = folder / ".partial-checkpoint.safetensors"
    partial.unlink(missing_ok=True)
    while process.poll() is None and rows_in(folder) < rows:
        time.sleep(0.002)
    while inside_write and process.poll() is None and not partial.exists():
        pass
    time.sleep(0 if inside_write else rng.uniform(0, 0.02))
    process.kill()
    if process.wait() != -9:
        raise RuntimeError(f"The run ended by itself, with code {process.returncode}.")
    return partial.exists()


def survive(env: str, steps: int, folder: Path, kills: int, rng: random.Random) -> int:
    """Train through `kills` kills. Gives how many were inside a checkpoint write."""
    process, inside = start("train", env, "--steps", steps, "--out", folder, *FLAGS), 0
    for index in range(kills):
        # One line is the header, so the first kill can come before any checkpoint.
        rows = rows_in(folder) + rng.choice([1, rng.randint(2, max(steps // 256 // (2 * kills), 2))])
        inside += kill(process, folder, rows, index % 3 == 1, rng)
        process = start("resume", folder)
    if process.wait():
        raise RuntimeError("The last resume failed.")
    return inside


if __name__ == "__main__":
    runs, inside, matched = -(-int(sys.argv[1] if len(sys.argv) > 1 else 50) // KILLS_PER_RUN), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        for index in range(runs):
            env, steps = [("Pendulum-v1", 40_960), (THERMOSTAT, 20_480)][index % 2]
            unbroken, broken = Path(scratch, f"unbroken-{index % 2}"), Path(scratch, str(index))
            if not unbroken.exists():
                survive(env, steps, unbroken, 0, random.Random(0))
            inside += survive(env, steps, broken, KILLS_PER_RUN, random.Random(index))
            matched += fingerprint(broken) == fingerprint(unbroken)
    print(
        f"{runs * KILLS_PER_RUN} kills, {inside} inside a checkpoint write; {matched} of {runs} runs match bit for bit"
    )
    sys.exit(matched != runs)
