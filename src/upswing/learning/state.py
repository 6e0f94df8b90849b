"""What one policy's learning carries from update to update, and the order of the stages that own parts of it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from upswing.algorithms.algorithm import Algorithm
from upswing.core.programs import as_key
from upswing.core.seeding import child_key
from upswing.core.stored import stored
from upswing.envs.spec import AgentSpec
from upswing.learning.stages import Stage
from upswing.learning.stages.focus import with_focus
from upswing.learning.stages.normaliser import update_normaliser
from upswing.learning.stages.novelty import Novelty, add_novelty_bonus
from upswing.learning.stages.rewards import RewardStatistics, clip_rewards, scale_rewards, shrink_values
from upswing.maths.returns import RewardScaler
from upswing.networks.agent import Agent
from upswing.networks.layers import Builder
from upswing.networks.policy import Policy
from upswing.settings.run import NetworkSettings

STAGES = (
    Stage("clip", clip_rewards, lambda algorithm: algorithm.clip_rewards),
    Stage("rewards", scale_rewards, init=RewardStatistics.create),
    Stage("shrink", shrink_values, lambda algorithm: algorithm.scale_rewards and algorithm.stored_samples > 0),
    Stage("normaliser", update_normaliser),
    Stage("novelty", add_novelty_bonus, lambda algorithm: algorithm.novelty_weight is not None, Novelty.create),
    Stage("focus", with_focus, lambda algorithm: algorithm.focus),
)
"""From the outermost to the one next to the algorithm's update."""


@stored("agent", "algorithm", "stages")
class LearnerState(NamedTuple):
    agent: Agent
    algorithm: PyTree
    """The algorithm's own state, such as its optimiser's. It is None until `Learner.start` has compiled its `init`."""
    stages: dict[str, PyTree]
    """Each stage's state, by its name."""

    @classmethod
    def create(cls, algorithm: Algorithm, network: NetworkSettings, spec: AgentSpec, key: np.ndarray) -> "LearnerState":
        """Untrained networks for agents with these spaces. `algorithm.num_envs` is the number of their lanes."""
        builder = Builder(network, np.random.default_rng(key))
        policy = Policy.create(spec.policy, spec.action, builder, masked=bool(spec.mask))
        agent = Agent.create(policy, spec.observation.without(spec.policy), algorithm.critic_design, builder)
        agent = agent.with_auxiliary(algorithm.create_auxiliary(agent, as_key(child_key(key, 0))))
        stages = {x.name: x.init(agent, algorithm.num_envs, builder) for x in STAGES if x.applies(algorithm)}
        return cls(agent, None, stages)

    def with_episodes_restarted(self) -> "LearnerState":
        """The state without the discounted returns of the episodes that were under way."""

        def restart(part: PyTree) -> PyTree:
            return part._replace(discounted=jnp.zeros_like(part.discounted)) if isinstance(part, RewardScaler) else part

        return self._replace(stages=jax.tree.map(restart, self.stages, is_leaf=lambda x: isinstance(x, RewardScaler)))
