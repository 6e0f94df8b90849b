"""The time and memory of a report over 1,000 runs, each with the metrics of a million steps."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from processes import time_command

import upswing
from upswing.settings.analysis import AnalysisSettings
from upswing.storage import run_folder
from upswing.storage.study_folder import StudyEntry, StudyIndex

ENVS, VARIANTS, SEEDS = 10, 10, 10

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        root, real = Path(scratch, "study"), Path(scratch, "real")
        upswing.train("Pendulum-v1", "ppo", 1_000_000, out=real, report=False, progress=False)
        summary = run_folder.read_summary(real)
        groups = [
            StudyEntry(f"env {e}", f"variant {v}", f"env-{e}/variant-{v}", {"code": v}, list(range(SEEDS)))
            for e in range(ENVS)
            for v in range(VARIANTS)
        ]
        StudyIndex("A large study", AnalysisSettings(), groups).write(root)
        for folder in (group.run(root, seed) for group in groups for seed in group.seeds):
            run_folder.write_summary(folder, summary | {"score": rng.normal(-150, 10)})
            for name in (run_folder.METRICS, run_folder.CONFIG):
                shutil.copy(real / name, folder)
        for _ in range(3):
            result = time_command("report", root, cores=1)
            print(f"{ENVS * VARIANTS * SEEDS} runs: {result['seconds']:.1f} s, {result['megabytes']:.0f} MB")
