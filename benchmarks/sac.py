"""SBX's SAC as a baseline at equal CPU time. As a script, it tries each candidate's settings on a development seed."""

import json
from typing import Any

from processes import HERE, python_for, time_process

RUNS = HERE / ".runs" / "sac"
# SBX's defaults spend a gradient step of 256-256 networks on every env step, which a short CPU budget cannot afford.
_LIGHT = {"num_envs": 8, "train_freq": 8, "learning_rate": 1e-3, "learning_starts": 2000, "n_steps": 3}
_WIDE, _NARROW = ({"policy_kwargs": {"net_arch": [width, width]}} for width in (128, 64))
CANDIDATES = {
    "wide": _LIGHT | _WIDE | {"gradient_steps": 8},
    "wide-quick": _LIGHT | _WIDE | {"gradient_steps": 8, "policy_delay": 2, "learning_rate": 3e-3, "tau": 0.02},
    "narrow": _LIGHT | _NARROW | {"gradient_steps": 16},
    "narrow-quick": _LIGHT | _NARROW | {"gradient_steps": 16, "policy_delay": 2, "learning_rate": 3e-3, "tau": 0.02},
}
CHOSEN = "narrow-quick"
# CPU seconds on a Skylake, where SAC takes about half the comparison's steps. Far fewer would mostly measure compiling.
DEVELOPMENT_SEED, DEVELOPMENT_BUDGETS = 100, {"HalfCheetah-v5": 223, "Walker2d-v5": 252}


def run_sac(env: str, seed: int, budget: float, candidate: str = CHOSEN) -> dict[str, Any]:
    """The score, the steps taken, and each episode's step, CPU seconds and return."""
    if not (file := RUNS / f"{env}-{candidate}-{budget:.0f}s-seed-{seed}.json").exists():
        job = json.dumps([env, seed, budget, CANDIDATES[candidate]])
        output = time_process([python_for("sbx"), HERE / "runners" / "run_sac.py", job])["output"]
        RUNS.mkdir(parents=True, exist_ok=True)
        file.write_text(output.splitlines()[-1])
    return json.loads(file.read_text())


if __name__ == "__main__":
    for env, budget in DEVELOPMENT_BUDGETS.items():
        for candidate in CANDIDATES:
            result = run_sac(env, DEVELOPMENT_SEED, budget, candidate)
            print(f"{env} {candidate}: {result['score']:.0f} after {result['steps']:,} steps", flush=True)
