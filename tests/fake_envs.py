"""Small envs whose every value is known, and stand-ins for other libraries. Workers import this, so JAX is not here."""

import copy
import ctypes
import os
import subprocess
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

QUIET = {"progress": False, "report": False, "tensorboard": False, "score_episodes": 0, "eval_every": 0}
# Runs that share these settings and the counter's spaces share their compiled programs.
TINY = QUIET | {
    "algo": "ppo",
    "num_envs": 2,
    "rollout_steps": 12,
    "minibatch_size": 24,
    "epochs": 1,
    "hidden_sizes": (4,),
    "learning_rate": 1e-2,
    "workers": 0,
}

EVERY_OBSERVATION = Dict(
    {
        "image": Box(0, 255, (2, 2, 1), np.uint8),
        "scalar": Box(-1, 1, (), np.float64),
        "counts": Box(-5, 5, (2,), np.int64),
        "mode": Discrete(3, start=-1),
        "parts": Tuple((MultiDiscrete([2, 3], start=[5, -2]), Dict({"bits": MultiBinary((2, 1))}))),
    }
)
EVERY_ACTION = Dict(
    {
        "force": Box(np.array([[300.0], [0.1]]), np.array([[500.0], [0.3]]), dtype=np.float64),
        "valve": Box(-1000, 4000, (), np.float32),
        "units": Box(-3, 7, (2,), np.int8),
        "mode": Discrete(3, start=-1),
        "more": Tuple((MultiDiscrete([[2, 4]], start=[[10, -3]]), MultiBinary(2))),
    }
)
OPEN_ACTION = Box(np.float32([300, 0, -np.inf]), np.float32([500, np.inf, np.inf]))


class Counter(gymnasium.Env):
    """Observes 0, 1, ..., `length`, and pays `pay` times the count."""

    observation_space = Box(0, np.inf, (1,), np.float32)
    action_space = Box(-1, 1, (1,), np.float32)

    def __init__(self, length=3, pay=1.0, truncate=False):
        self.length, self.pay, self.truncate = length, pay, truncate
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        end = self.count == self.length
        info = {"count": self.count, "is_success": end, "label": "text"}
        return self.observe(), self.pay * self.count, end and not self.truncate, end and self.truncate, info

    def observe(self):
        return np.float32([self.count])

    def close(self):
        self.closed = True


def make_counter(**arguments):
    return Counter(**arguments)


class InPlace(Counter):
    def __init__(self):
        super().__init__()
        self.buffer = np.zeros(1, np.float32)

    def observe(self):
        self.buffer[0] = self.count
        return self.buffer


class Noisy(Counter):
    """Its observations and rewards are its random stream, and its rewards also depend on the action."""

    def observe(self):
        return np.float32([self.np_random.random()])

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.np_random.random() - float(action[0]) ** 2, *rest


class Faulty(Counter):
    """Never ends, and goes wrong in the given way at step `at`."""

    def __init__(self, fault, at=100, pids=None):
        super().__init__(length=-1)
        self.fault, self.at, self.pids = fault, at, pids

    def step(self, action):
        observation, reward, terminated, truncated, info = result = super().step(action)
        if self.pids and self.count == 1:
            (Path(self.pids) / str(os.getpid())).touch()
        if self.count != self.at:
            return result
        if self.fault == "raise":
            raise RuntimeError("the solver gave up")
        if self.fault == "exit":
            os._exit(7)
        if self.fault == "stall":
            print("stalling", flush=True)
            time.sleep(600)
        if self.fault == "freeze":
            for own_session in (False, True):
                (Path(self.pids) / str(subprocess.Popen(["sleep", "600"], start_new_session=own_session).pid)).touch()
            print("stalling", flush=True)
            # A C call that keeps the GIL.
            ctypes.PyDLL(None).sleep(600)
        return {
            "nan reward": (observation, np.nan, terminated, truncated, info),
            "nan observation": (observation * np.nan, reward, terminated, truncated, info),
            "infinite observation": (observation * np.inf, reward, terminated, truncated, info),
            "shape": (np.zeros(2, np.float32), reward, terminated, truncated, info),
            "old api": (observation, reward, terminated, info),
            "two rewards": (observation, np.ones(2), terminated, truncated, info),
            "no info": (observation, reward, terminated, truncated, None),
        }[self.fault]


class Strict(gymnasium.Env):
    """Observes random members of one space, and fails on any action that the other does not contain."""

    def __init__(self, observation_space=EVERY_OBSERVATION, action_space=EVERY_ACTION):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        assert_legal(self.action_space, action)
        self.count += 1
        return self.observe(), self.np_random.random(), False, self.count == 5, {}

    def observe(self):
        if self.count == 0:
            self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


def assert_legal(space, action):
    assert space.contains(action), (space, action)
    if isinstance(space, Dict | Tuple):
        for key in space.keys() if isinstance(space, Dict) else range(len(space)):
            assert_legal(space[key], action[key])
    else:
        assert (action.dtype, action.shape) == (space.dtype, space.shape)


class FakeEnvPool:
    """As EnvPool does: next-step reset, unbatched spaces, an ignored seed, and an `env_id` in the info."""

    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs=2, batch_size=None):
        self.config = {"num_envs": num_envs, "batch_size": batch_size or num_envs}
        self.counts = np.zeros(num_envs, np.int32)

    def send(self, action):
        assert action.shape == (len(self.counts), 1)
        self.counts = np.where(self.counts == 3, 0, self.counts + 1)

    def recv(self):
        counts, ids = self.counts, np.arange(len(self.counts), dtype=np.int32)
        info = {"env_id": ids, "players": {"env_id": ids}, "count": counts}
        return np.float32(counts[:, None]), np.float32(counts), counts == 3, np.zeros(len(counts), bool), info

    def step(self, action):
        self.send(action)
        return self.recv()

    def reset(self, env_id=None, *, seed=None, options=None):
        self.counts = np.zeros_like(self.counts)
        observation, *_, info = self.recv()
        return observation, info


def source_of(env, **settings):
    from upswing.envs.open import open_env
    from upswing.settings.run import EnvSettings

    return open_env(env, EnvSettings(**{"workers": 0, **settings}))


def placement_of(source, **options):
    from upswing.envs.host.placement import Placement

    return Placement(source, source.new_restarts(), **options)


def make_copies(source, num_envs):
    return placement_of(source).make_copies(num_envs)


def collector_for(source, policies, num_envs, steps):
    from upswing.collect.backend import open_backend
    from upswing.core.clock import Clock

    return open_backend(source, source.new_restarts(), Clock()).collector(policies, num_envs, steps)


def policy_for(observation_space, action_space, keys=(), **settings):
    """An untrained policy whose actions depend on its observation, and whose normaliser is not the identity."""
    import equinox as eqx

    from upswing.core.spaces import Layout
    from upswing.maths.statistics import Moments
    from upswing.networks.layers import Builder
    from upswing.networks.policy import Policy
    from upswing.settings.run import NetworkSettings

    rng = np.random.default_rng(0)
    builder = Builder(NetworkSettings(**{"hidden_sizes": (4,), "weight_init": "uniform", **settings}), rng)
    policy = Policy.create(
        Layout.of(observation_space, "observation", keys), Layout.of(action_space, "action"), builder
    )
    size = policy.encoder.moments.mean.size
    moments = Moments(np.float32(100), np.float32(rng.normal(size=size)), np.float32(rng.uniform(0.5, 4, size)))
    actor = policy.actor.output.weight * 3
    # Some features are dense and some sparse, so that whatever repeats the encoder must apply its gains.
    absolute = np.float32(np.resize([0.8, 0.4], size) * np.sqrt(moments.variance))
    fitted = moments, absolute, np.resize(np.float32([1, 1, 0.5]), size), actor
    return eqx.tree_at(
        lambda p: (p.encoder.moments, p.encoder.absolute_deviation, p.encoder.relevance, p.actor.output.weight),
        policy,
        fitted,
    )


def counter_policy():
    return policy_for(Counter.observation_space, Counter.action_space)
