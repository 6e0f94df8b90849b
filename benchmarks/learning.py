"""Do the defaults learn? Five seeds of each case, each final policy scored on 100 episodes of the real env.

    python benchmarks/learning.py [WORD ...]

With words, only the cases whose names hold one of them run. Run again, it continues where it stopped; after a change
to the code, delete benchmarks/.runs/learning first.
"""

import json
import sys
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import gymnasium
from controllers import CONTROLLERS, mean_return, tuned_return

import upswing
from upswing.analysis.statistics import mean_interval

RUNS = Path(__file__).resolve().parent / ".runs" / "learning"
SEEDS, EPISODES, SCORING_SEED = 5, 100, 1000
PPO_FAMILY, REPLAY = ("ppo", "penalty-ppo"), "penalty-ppo-replay"


class Case(NamedTuple):
    env: str
    algo: str
    steps: int
    preset: bool = False

    @property
    def task(self) -> str:
        return self.env.rpartition(":")[2]

    @property
    def name(self) -> str:
        return f"{self.task}-{self.algo}{'-preset' if self.preset else ''}"


CASES = [
    Case("Pendulum-v1", "penalty-ppo", 60_000, preset=True),
    *(Case("Pendulum-v1", algo, 200_000) for algo in PPO_FAMILY),
    Case("Pendulum-v1", REPLAY, 12_000, preset=True),
    Case("Pendulum-v1", REPLAY, 30_000),
    Case("Pendulum-v1", "trpo", 500_000),
    Case("Pendulum-v1", "vpg", 1_000_000),
    *(Case("CartPole-v1", algo, 100_000) for algo in PPO_FAMILY),
    Case("CartPole-v1", REPLAY, 50_000),
    *(Case("CartPole-v1", algo, 500_000) for algo in ("trpo", "vpg")),
    *(Case("Acrobot-v1", algo, 300_000) for algo in PPO_FAMILY),
    *(Case(env, algo, 100_000) for env in CONTROLLERS for algo in PPO_FAMILY),
    *(Case(env, algo, 300_000) for env in ("Hopper-v5", "InvertedDoublePendulum-v5") for algo in PPO_FAMILY),
    *(Case("LunarLander-v3", algo, 500_000) for algo in PPO_FAMILY),
    Case("LunarLander-v3", REPLAY, 150_000),
]


def score(case: Case, seed: int) -> float:
    folder = RUNS / case.name / f"seed-{seed}"
    if not (scored := folder / "score.json").exists():
        if (folder / "config.toml").exists():
            upswing.resume(folder, progress=False)
        else:
            # These three change what is measured and drawn along the way, and nothing that is learned.
            lean = {"eval_every": 0, "score_episodes": 0, "report": False}
            upswing.train(case.env, case.algo, case.steps, seed, folder, preset=case.preset, progress=False, **lean)
        scored.write_text(json.dumps(upswing.evaluate(folder, episodes=EPISODES, seed=SCORING_SEED).mean_return))
    return json.loads(scored.read_text())


def reference(env: str) -> str:
    if env in CONTROLLERS:
        return f"{tuned_return(env, EPISODES, SCORING_SEED):.4g} (controller)"
    real = gymnasium.make(env)
    real.action_space.seed(0)
    return f"{mean_return(real, lambda _: real.action_space.sample(), EPISODES, SCORING_SEED):.4g} (random)"


if __name__ == "__main__":
    print("| env | algorithm | steps | median | worst | mean (95% interval) | for scale |\n|" + " --- |" * 7)
    references: dict[str, str] = {}
    for case in CASES:
        if len(sys.argv) == 1 or any(word in case.name for word in sys.argv[1:]):
            scores = [score(case, seed) for seed in range(SEEDS)]
            low, high = mean_interval(scores)
            scale = references[case.env] = references.get(case.env) or reference(case.env)
            cells = [case.task, f"`{case.algo}`{', preset' if case.preset else ''}", f"{case.steps:,}"]
            cells += [f"{median(scores):.4g}", f"{min(scores):.4g}", f"{mean(scores):.4g} ({low:.4g} to {high:.4g})"]
            print("| " + " | ".join([*cells, scale]) + " |", flush=True)
