"""What a run does differently when it improves a controller: its defaults, and how gently it explores."""

import dataclasses

import equinox as eqx
import numpy as np

from upswing.collect.evaluate import Evaluator
from upswing.core.errors import SettingError
from upswing.core.seeding import Stream, stream_key
from upswing.core.types import Table
from upswing.learning.learner import LearnerState
from upswing.networks.correction import MOST_NOISE
from upswing.networks.policy import Policy
from upswing.settings.run import NetworkSettings
from upswing.training.gentle_start import noisiest_affordable

DEFAULTS: Table = {"backend": "gymnasium", "score_episodes": 100, "target_entropy": None}
"""For those of these settings that the run's algorithm has."""
_NOISES = MOST_NOISE / 2.0 ** np.arange(7, -1, -1)
_EPISODES = 20


def refuse_misfits(network: NetworkSettings) -> None:
    if network.distribution != "gaussian" or not network.rescale_actions:
        raise SettingError("improve adds a Gaussian correction, so leave distribution and rescale_actions as they are.")


def with_gentle_noise(first: LearnerState, evaluator: Evaluator, seed: int) -> LearnerState:
    """The untrained state with the most noise that costs little, found by doubling it from next to none."""
    policy, key = first.agent.policy, stream_key(seed, Stream.START)
    policies = [_with_noise(policy, noise) for noise in _NOISES]
    gentle = noisiest_affordable(policies, lambda one, sample: evaluator.evaluate(one, _EPISODES, key, sample))
    return first._replace(agent=dataclasses.replace(first.agent, policy=gentle))


def _with_noise(policy: Policy, noise: float) -> Policy:
    return eqx.tree_at(lambda own: own.correction.noise, policy, np.array(noise, np.float32))
