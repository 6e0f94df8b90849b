"""What a run does differently when it improves a controller: its defaults, its noise, and the test of its result."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np

from upswing.analysis.paired import Difference
from upswing.collect.evaluate import Evaluator
from upswing.core import references
from upswing.core.controllers import Controller
from upswing.core.errors import SettingError
from upswing.core.evaluation import Evaluation
from upswing.core.seeding import Stream, stream_key
from upswing.core.types import Table
from upswing.learning.learner import LearnerState
from upswing.networks.correction import MOST_NOISE
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.settings.run import EnvSettings, NetworkSettings, RunSettings
from upswing.training.gentle_start import noisiest_affordable

DEFAULTS: Table = {
    "backend": "gymnasium",
    "score_episodes": 100,
    "target_entropy": None,
    # A small correction's advantage is lost in the errors of a Q critic, or of one that moves with the actor.
    "critic": "v",
    "shared_trunk": False,
    "live_advantage": False,
}
"""For those of these settings that the run's algorithm has."""
# The finer ladder is tried only where the usual one's second step already costs too much.
_NOISE_LADDERS = MOST_NOISE / 2.0 ** np.arange(7, -1, -1), MOST_NOISE / 2.0 ** np.arange(15, 6, -1)
_EPISODES = 20
# A policy may replace the controller if it is ahead, and a loss of this share of the return can be ruled out.
_TOLERATED_LOSS = 0.01


def refuse_misfits(network: NetworkSettings, env: EnvSettings) -> None:
    if env.critic_keys:
        raise SettingError("critic_keys would hide readings from the controller too, so it does not work with improve.")
    if (controller := Controller(network.improve)).is_built_in:
        raise SettingError(f"{controller.name} cannot be corrected. Give improve your own controller, or leave it out.")
    if isinstance(network.improve, str) and not references.is_reference(network.improve):
        raise SettingError(
            f"improve takes a controller as file.py:Name, and not '{network.improve}'. "
            "To start from a log use imitate, and from a run use warm_start."
        )
    controller.load()
    if network.distribution != "gaussian" or not network.rescale_actions:
        raise SettingError("improve adds a Gaussian correction, so leave distribution and rescale_actions as they are.")


def with_gentle_noise(first: LearnerState, evaluator: Evaluator, seed: int) -> LearnerState:
    """The untrained state with the most noise that costs little, found by doubling it from next to none."""
    policy, key = without_correction(first.agent.policy), stream_key(seed, Stream.START)
    assert policy.correction
    # Noise that is mostly cut off at the largest correction would drive the mean to that limit.
    room = min(1, 2 * policy.correction.limit)
    for ladder in _NOISE_LADDERS:
        policies = [_with_noise(policy, room * noise) for noise in ladder]
        gentle = noisiest_affordable(policies, lambda one, sample: evaluator.evaluate(one, _EPISODES, key, sample))
        if gentle is not policies[0]:
            break
    return first._replace(agent=dataclasses.replace(first.agent, policy=gentle))


def _with_noise(policy: Policy, noise: float) -> Policy:
    return eqx.tree_at(lambda own: own.correction.noise, policy, np.array(noise, np.float32))


def without_correction(policy: Policy) -> Policy:
    """The policy with an output of zero, which acts exactly as its controller does."""
    return eqx.tree_at(lambda own: own.actor.output, policy, replace_fn=lambda x: jax.tree.map(np.zeros_like, x))


class ControllerTrial:
    """Plays policies against the controller, on the same episodes. `play` takes a policy and a number of them."""

    def __init__(
        self, play: Callable[[Policy | Team, int], Evaluation], controller: Policy | Team, run: RunSettings
    ) -> None:
        self._play, self._controller = play, controller
        # A rare failure shows only in many episodes.
        self._episodes = 20 * run.eval_episodes
        self._returns: dict[int, list[float]] = {}

    def objection(self, policy: Policy | Team) -> str | None:
        """Why the policy should not replace the controller, or None if it should. A close call gets more episodes."""
        for count in (self._episodes, 3 * self._episodes):
            if count not in self._returns:
                self._returns[count] = self._play(self._controller, count).returns
            ours, theirs = self._play(policy, count).returns, self._returns[count]
            gain = Difference.of(ours, theirs)
            assert gain.ci_low is not None
            if gain.mean <= 0:
                break
            if gain.ci_low > -_TOLERATED_LOSS * abs(np.mean(theirs)):
                return None
        scores = f"scored {np.mean(ours):.6g} against the controller's {np.mean(theirs):.6g} on {count} episodes"
        return scores if gain.mean <= 0 else f"{scores}, which does not rule out that it is worse"
