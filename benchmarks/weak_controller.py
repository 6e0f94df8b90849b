"""On a swing-up where training from scratch finds nothing, how far does each start get from a weak controller?

    python benchmarks/weak_controller.py [--starts scratch improve imitate log] [--seeds 0 1 2 3 4] [--steps N]

Each result is added to the results file as it comes, and one that is already there is not run again.
"""

import argparse
import csv
import json
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import upswing
from upswing.analysis.paired import Difference

ROOT = Path(__file__).resolve().parents[1]
TASK = ROOT / "examples" / "swing_up.py"
ENV, CONTROLLER, CODE = f"{TASK}:SwingUp", f"{TASK}:pump", runpy.run_path(str(TASK))
STARTS = ("scratch", "improve", "imitate", "log")
EPISODES, LOGGED_EPISODES, FRESH_SEED = 200, 20, 10**6


def write_log(path: Path, seed: int) -> None:
    env = CODE["SwingUp"]()
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["episode", *(f"observation[{index}]" for index in range(3)), "action", "reward"])
        for episode in range(LOGGED_EPISODES):
            observation, _ = env.reset(seed=seed * LOGGED_EPISODES + episode)
            for _ in range(CODE["STEPS"]):
                following, reward, *_ = env.step(action := CODE["pump"](observation))
                writer.writerow([episode, *observation, *action, reward])
                observation = following


def fresh_returns(act: Callable) -> np.ndarray:
    """The returns of the same fresh episodes, for a function from a batch of observations to their actions."""
    envs, returns = [CODE["SwingUp"]() for _ in range(EPISODES)], np.zeros(EPISODES)
    observations = [env.reset(seed=FRESH_SEED + index)[0] for index, env in enumerate(envs)]
    for _ in range(CODE["STEPS"]):
        steps = [env.step(action) for env, action in zip(envs, act(np.array(observations)), strict=True)]
        observations, returns = [step[0] for step in steps], returns + [step[1] for step in steps]
    return returns


def measure(start: str, seed: int, steps: int, algo: str | None, baseline: np.ndarray) -> dict:
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        settings = {} if start == "scratch" else {start: CONTROLLER}
        if start == "log":
            write_log(log := Path(folder, "log.csv"), seed)
            settings = {"imitate": log}
        run = upswing.train(ENV, algo, steps, seed, progress=False, **settings)
    returns = fresh_returns(run.policy.stateful().act)
    gain, tenths = Difference.of(returns, baseline), np.array_split(run.metrics["episode_return"], 10)
    return {
        "return": returns.mean(),
        "controller": baseline.mean(),
        "gain": [gain.ci_low, gain.ci_high],
        "training_by_tenth": [round(float(np.nanmean(tenth)), 1) for tenth in tenths],
        "delivered": run.delivery.which,
        "clone": run.imitation and {name: run.imitation[name] for name in ("clone_return", "std", "env_steps")},
        "cpu_seconds": round(time.process_time() - began),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=STARTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--algo")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks" / "results" / "weak_controller.jsonl")
    flags = parser.parse_args()
    baseline = fresh_returns(lambda observations: map(CODE["pump"], observations))
    done = list(map(json.loads, flags.results.read_text().splitlines())) if flags.results.exists() else []
    for start in flags.starts:
        for seed in flags.seeds:
            key = {"start": start, "seed": seed, "steps": flags.steps, "algo": flags.algo}
            if not (row := next((row for row in done if key.items() <= row.items()), None)):
                row = key | measure(start, seed, flags.steps, flags.algo, baseline)
                with flags.results.open("a") as file:
                    print(json.dumps(row), file=file)
            ratio = row["return"] / row["controller"]
            print(f"{start} seed {seed}: {row['return']:.1f}, {ratio:.2f} times the controller's", flush=True)


if __name__ == "__main__":
    main()
