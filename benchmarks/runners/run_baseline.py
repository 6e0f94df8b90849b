"""One run of a baseline with its default settings, under `VecNormalize`: Stable-Baselines3's PPO, or SBX's SAC."""

import importlib.util
import json
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces, wrappers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

SOURCE = Path(__file__).resolve().parents[2] / "src"
# PPO's default rollout of 2,048 steps is spread over 8 envs, as upswing's is.
ENVS, OPTIONS = {"sb3": 8, "sbx": 1}, {"sb3": {"n_steps": 256}, "sbx": {}}
library, name, frames, steps, seed, episode_seeds = json.loads(sys.argv[1])


class FlatActions(gymnasium.ActionWrapper):
    """Both libraries take only a Discrete action from 0 or a flat Box, and SB3's docs advise the range [−1, 1]."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.is_discrete = isinstance(env.action_space, spaces.Discrete)
        self.flat = spaces.flatten_space(env.action_space)
        self.action_space = (
            spaces.Discrete(*self.flat.shape) if self.is_discrete else spaces.Box(-1, 1, self.flat.shape)
        )

    def action(self, action: np.ndarray) -> object:
        if self.is_discrete:
            return int(self.env.action_space.start + action)
        scaled = self.flat.low + (action + 1) / 2 * (self.flat.high - self.flat.low)
        return spaces.unflatten(self.env.action_space, scaled.round() if self.flat.dtype.kind == "i" else scaled)


def make() -> gymnasium.Env:
    module, _, task = name.partition(":")
    if module.startswith("upswing."):
        # The tasks' files need nothing else of upswing, which is not installed here.
        spec = importlib.util.spec_from_file_location("tasks", SOURCE / f"{module.replace('.', '/')}.py")
        spec.loader.exec_module(tasks := importlib.util.module_from_spec(spec))
        env = getattr(tasks, task)()
    else:
        env = gymnasium.make(name)
    env = wrappers.FrameStackObservation(env, frames) if frames > 1 else env
    return FlatActions(wrappers.DtypeObservation(wrappers.FlattenObservation(env), np.float32))


def play(env: gymnasium.Env, episode_seed: int) -> float:
    (observation, _), total, ended = env.reset(seed=episode_seed), 0.0, False
    while not ended:
        action = model.predict(training.normalize_obs(observation), deterministic=True)[0]
        observation, reward, terminated, truncated, _ = env.step(action)
        total, ended = total + float(reward), terminated or truncated
    return total


torch.set_num_threads(1)
training, scored = make_vec_env(make, ENVS[library], seed=1000 * seed), make()
if library == "sbx" and isinstance(training.action_space, spaces.Discrete):
    print("null")
    sys.exit()
# SAC's first temperature suits the outside tasks' own rewards, but not the plants' raw units.
training = VecNormalize(training, norm_reward=library == "sb3" or name.startswith("upswing."))
algorithm = stable_baselines3.PPO if library == "sb3" else importlib.import_module("sbx").SAC
started = time.process_time()
model = algorithm("MlpPolicy", training, seed=1000 * seed, device="cpu", **OPTIONS[library]).learn(steps)
score = float(np.mean([play(scored, episode_seed) for episode_seed in episode_seeds]))
print(json.dumps({"score": score, "seconds": round(time.process_time() - started)}))
