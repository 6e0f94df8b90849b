"""Does --improve beat a tuned controller? Five seeds a plant, each delivered policy against it on 200 fresh episodes.

    python benchmarks/improve.py [PLANT ...]

Run again, it continues where it stopped; after a change to the code, delete benchmarks/.runs/improve first.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import upswing
from upswing.analysis.statistics import mean_interval
from upswing.storage.metrics import read_metrics

ROOT = Path(__file__).resolve().parents[1]
RUNS = ROOT / "benchmarks" / ".runs" / "improve"
SEEDS, STEPS, EPISODES, SCORING_SEED = 5, 299_008, 200, 1000
"""The steps are the most whole rollouts within 300,000."""
PLANTS = {
    "Reactor": ("examples/reactor.py", "CascadePI"),
    "Thermostat": ("examples/thermostat.py", "proportional"),
    "Reservoir": ("src/upswing/envs/tasks/held_out_plants.py", "linear_release"),
    "Servers": ("src/upswing/envs/tasks/held_out_plants.py", "track_load"),
    "Ship": ("src/upswing/envs/tasks/held_out_plants.py", "autopilot"),
    "Battery": ("src/upswing/envs/tasks/held_out_plants.py", "buy_low"),
    "motor": ("examples/motor.py", "CurrentPI"),
}
"""The motor needs gym-electric-motor."""
SHORTER = {"motor": {"steps": 60_000}}
FIRST_SEEDS = {"Servers": 5, "Battery": 5}
"""Seeds 0 to 4 of these two informed the rule for discrete actions."""


def dearest_tenth(folder: Path) -> float:
    """The highest mean cost of the training episodes that ended in one tenth of the run."""
    metrics = read_metrics(folder).arrays()
    ended = metrics["episodes"] > 0
    tenth = np.minimum(metrics["step"] * 10 // metrics["step"][-1], 9).astype(int)[ended]
    counts = metrics["episodes"][ended]
    return float(np.max(np.bincount(tenth, -metrics["episode_return"][ended] * counts) / np.bincount(tenth, counts)))


def measure(env: str, controller: str, seed: int, folder: Path, **settings: object) -> dict[str, float | str]:
    if not (result := folder / "result.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        settings = {"steps": STEPS, "report": False, "score_episodes": 0} | settings
        run = upswing.train(env, improve=controller, seed=seed, out=folder, progress=False, **settings)
        # Each seed has fresh episodes of its own, so that the interval over seeds includes their luck.
        ours = upswing.evaluate(run.policy, env, EPISODES, seed=SCORING_SEED + seed, against=controller)
        cost = -ours.against.mean_return
        measured = {
            "controller": cost,
            "saved": 100 * (cost + ours.mean_return) / cost,
            "delivered": run.delivery.which,
        }
        result.write_text(
            json.dumps(measured | {"training": dearest_tenth(folder) / cost, "info": [ours.info, ours.against.info]})
        )
    return json.loads(result.read_text())


def row(plant: str, results: list[dict[str, float | str]]) -> str:
    saved, training, cost = ([float(one[key]) for one in results] for key in ("saved", "training", "controller"))
    low, high = mean_interval(saved)
    kept = sum(one["delivered"] == "controller" for one in results)
    cells = f"{np.mean(saved):.1f}% ({low:.1f} to {high:.1f})", f"{min(saved):.1f}%", str(kept), f"{max(training):.2f}"
    return f"| {plant} | {np.mean(cost):.4g} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print(
        "| plant | controller's cost | cost saved (95% interval) | worst seed | kept the controller | dearest tenth |"
    )
    print("|" + " --- |" * 6)
    for plant in sys.argv[1:] or PLANTS:
        env, controller = (f"{ROOT / PLANTS[plant][0]}:{name}" for name in (plant, PLANTS[plant][1]))
        seeds, own = [FIRST_SEEDS.get(plant, 0) + index for index in range(SEEDS)], SHORTER.get(plant, {})
        results = [measure(env, controller, seed, RUNS / plant / f"seed-{seed}", **own) for seed in seeds]
        print(row(plant, results), flush=True)
