"""The single cases that the docs describe: the reactor from each start, and two motors from gym-electric-motor.

    python benchmarks/case_studies.py [CASE ...]

Run it from the repository's root. The case `sweep` first needs `python benchmarks/improve.py motor`.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import improve

import upswing

REACTOR, CAUTIOUS, CASCADE = (f"examples/reactor.py:{name}" for name in ("Reactor", "CautiousPI", "CascadePI"))
TOO_HOT, TRIPS, SCORING_SEED = "share(temperature > 329) <= 1%", "sum(terminated) <= 5%", 1000


def within_the_limit(seed: int, **start: Any) -> None:
    """Train on the reactor under its limit, and compare with `CautiousPI` on 300 fresh episodes."""
    run = upswing.train(REACTOR, steps=300_000, seed=seed, constraints=[TOO_HOT], progress=False, **start)
    ours = upswing.evaluate(run.policy, REACTOR, 300, seed=SCORING_SEED + seed, against=CAUTIOUS)
    print(f"seed {seed}: {ours.mean_return / ours.against.mean_return:.1%} of CautiousPI's cost")
    print(run.delivery, *run.constraints, sep="\n", flush=True)


def cautious() -> None:
    for seed in range(3):
        within_the_limit(seed, improve=CAUTIOUS)


def scratch() -> None:
    within_the_limit(0)


def too_hot() -> None:
    within_the_limit(0, improve=CASCADE)


def clone() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = upswing.train(REACTOR, steps=60_000, out=folder, imitate=CASCADE, frame_stack=4, progress=False)
        for policy in (Path(folder, "clone.safetensors"), run.last_policy, run.policy):
            ours = upswing.evaluate(policy, REACTOR, 200, seed=SCORING_SEED, against=CASCADE)
            print(f"{ours.mean_return:.1f} beside the controller's {ours.against.mean_return:.1f}")
    print("Those are the clone, the last policy, and the delivered one, which is", run.delivery, flush=True)


def fits() -> None:
    for sees in ({}, {"frame_stack": 4}, {"memory": "gru"}):
        run = upswing.train(REACTOR, steps=1, seed=100, imitate=CASCADE, score_episodes=0, progress=False, **sees)
        print(sees, run.imitation, flush=True)


def synchronous_motor() -> gymnasium.Env:
    return gymnasium.make("gym_electric_motor:Cont-CC-PMSM-v0", max_episode_steps=200, visualization=())


def trips() -> None:
    run = upswing.train(synchronous_motor, steps=200_000, constraints=[TRIPS], progress=False)
    print(run.evaluation, *run.constraints, sep="\n")
    print("random:", upswing.evaluate("random", synchronous_motor, 200, seed=SCORING_SEED), flush=True)


def sweep() -> None:
    folder = improve.RUNS / "motor" / "seed-0"
    for volts in (57, 60, 63):
        ours = upswing.evaluate(folder, episodes=30, seed=SCORING_SEED, env_kwargs={"supply_volts": volts})
        print(f"{volts} V: {1 - ours.mean_return / ours.against.mean_return:.1%} of the cost saved", flush=True)


CASES = {case.__name__: case for case in (cautious, scratch, too_hot, clone, fits, trips, sweep)}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        print(name)
        CASES[name]()
