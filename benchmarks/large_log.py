"""The time and the peak memory that reading a log of a million rows takes, in each of several forms.

python benchmarks/large_log.py [ROWS]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces

from upswing.core.spaces import Layout
from upswing.storage.step_log import read_log

SPACE = spaces.Box(-np.inf, np.inf, (10,))
OBSERVATION, ACTION = Layout.of(SPACE, "observation"), Layout.of(spaces.Box(-1, 1, (2,)), "action")
FORMS = ("record.csv", "historian.csv", "arrays.npz")


def write(path: Path, rows: int) -> None:
    """A record, an archive, or a historian's export: newest first, with decimal commas and one bad cell in 1000."""
    import pandas as pd

    random = np.random.default_rng(0)
    names = [*OBSERVATION.columns("observation"), *ACTION.columns("action"), "reward"]
    table = pd.DataFrame(random.uniform(-1, 1, (rows, len(names))).astype(np.float32), columns=names)
    if path.name == "historian.csv":
        table = table.mask(random.random(table.shape) < 1e-3)
        table.insert(0, "Timestamp", pd.date_range("2024-01-01", periods=rows, freq="s"))
        table[::-1].to_csv(path, index=False, sep=";", decimal=",", na_rep="Bad", date_format="%d.%m.%Y %H:%M:%S")
        return
    episode, step = np.divmod(np.arange(rows), 200)
    table = table.assign(episode=episode, step=step, terminated=False, truncated=step == 199)
    if path.suffix == ".npz":
        np.savez(path, **{name: column.to_numpy() for name, column in table.items()})
    else:
        table.to_csv(path, index=False)


def read(path: Path) -> None:
    start, cpu_start = time.perf_counter(), time.process_time()
    log = read_log(path, OBSERVATION, ACTION, False, SPACE)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{path.name:14} {path.stat().st_size / 1e6:4.0f} MB file  {len(log):9,} rows kept  {seconds:5.1f} s  "
        f"{cpu_seconds:5.1f} CPU s  {peak / 1e6:4.0f} MB at the peak"
    )


def main(rows: str = "1000000", task: str = "", path: str = "") -> None:
    if task:
        return write(Path(path), int(rows)) if task == "write" else read(Path(path))
    with tempfile.TemporaryDirectory() as folder:
        for form in FORMS:
            # Separate processes, so that the peak is the reading's own.
            for step in ("write", "read"):
                subprocess.run([sys.executable, __file__, rows, step, Path(folder, form)], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
