"""The memory that a run is estimated to need, against the most that it uses. Each shape runs in a fresh process.

    python benchmarks/memory.py [NAME ...]

What is used is the growth of the resident set from the moment of the estimate, so it leaves out Python and JAX. A
second go finds its programs in the cache, and uses less.
"""

import resource
import subprocess
import sys
import tempfile
from typing import Any

import gymnasium
import numpy as np
import psutil

FRAMES, GRID, VECTOR = ((4, 84, 84), "uint8"), ((10, 10, 8), "uint8"), ((400,), "float32")
SHAPES = {
    "frames": (FRAMES, {}),
    "frames-ppo": (FRAMES, {"algo": "ppo"}),
    "frames-trpo": (FRAMES, {"algo": "trpo", "rollout_steps": 128, "cg_iterations": 1, "backtrack_steps": 1}),
    "frames-vpg": (FRAMES, {"algo": "vpg", "rollout_steps": 128}),
    "frames-replay": (FRAMES, {"algo": "penalty-ppo-replay", "buffer_size": 4096, "update_ratio": 8}),
    "colour": (((96, 96, 3), "uint8"), {}),
    "grid": (GRID, {"num_envs": 64}),
    "vector": (VECTOR, {"num_envs": 64, "rollout_steps": 1024, "minibatch_size": 4096}),
    "vector-replay": (VECTOR, {"algo": "penalty-ppo-replay", "buffer_size": 100_000}),
    "compiled": (None, {"num_envs": 1024, "rollout_steps": 1024, "minibatch_size": 4096}),
}


class Noise(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, dtype)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.time += 1
        return self.observe(), float(action[0]), False, self.time == 50, {}

    def observe(self) -> np.ndarray:
        space = self.observation_space
        return self.np_random.integers(0, 255, space.shape, np.uint8).astype(space.dtype)


def measure(name: str) -> None:
    import upswing
    from upswing.training import footprint as memory
    from upswing.training.config import resolve_config

    space, settings = SHAPES[name]
    env = (lambda: Noise(*space)) if space else "Pendulum-v1"
    algorithm = resolve_config({"env": env, **settings}).algorithm
    seen, estimate_bytes = [], memory.estimate_bytes

    def note(*arguments: Any) -> tuple[int, ...]:
        seen.append((parts := estimate_bytes(*arguments), psutil.Process().memory_info().rss))
        return parts

    memory.estimate_bytes = note
    steps = 2 * algorithm.num_envs * algorithm.rollout_steps
    brief = {"epochs": 1, "eval_every": 0, "score_episodes": 0, "report": False, "workers": 0, "checkpoint_every": 0}
    with tempfile.TemporaryDirectory() as folder:
        upswing.train(env, steps=steps, out=folder, progress=False, **brief, **settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    estimate, used = sum(seen[0][0]) + memory.COMPILER_BYTES, peak - seen[0][1]
    print(f"{name:<14} estimated {estimate / 1e9:.2f} GB, used {used / 1e9:.2f} GB, ratio {estimate / used:.2f}")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(sys.argv[1])
    else:
        for name in sys.argv[1:] or SHAPES:
            subprocess.run([sys.executable, __file__, name], check=True)
