"""SBX's SAC for a budget of CPU seconds. As in upswing, those count compiling and leave out importing."""

import json
import sys
import time
from typing import Any

from sbx import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

SCORED_EPISODES = 10

env, seed, budget, settings = json.loads(sys.argv[1])
started, episodes = time.process_time(), []
envs = make_vec_env(env, settings.pop("num_envs", 1), seed=1000 * seed)
model = SAC("MlpPolicy", envs, seed=1000 * seed, device="cpu", **settings)


def goes_on(step: dict[str, Any], _: Any) -> bool:
    seconds = time.process_time() - started
    episodes.extend([model.num_timesteps, seconds, info["episode"]["r"]] for info in step["infos"] if "episode" in info)
    return seconds < budget


model.learn(10**9, callback=goes_on)
scored = make_vec_env(env, SCORED_EPISODES, seed=1000 * seed + 500)
score = evaluate_policy(model, scored, SCORED_EPISODES)[0]
print(json.dumps({"score": float(score), "steps": model.num_timesteps, "episodes": episodes}))
