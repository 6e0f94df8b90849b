"""Starting RL from a policy that is already good: noise that costs little, and a critic that learns first."""

from collections.abc import Callable, Sequence

import numpy as np

from upswing.algorithms.algorithm import Algorithm
from upswing.collect.evaluate import Evaluation
from upswing.networks.policy import Policy
from upswing.settings.algorithms import ProximalSettings, TRPOSettings, VPGSettings

# Exploring may cost this share of the return, or of the spread of the returns if that is larger.
_EXPLORATION_COST = 0.15
_LONGEST_HOLD = 10_000


def noisiest_affordable(policies: Sequence[Policy], play: Callable[[Policy, bool], Evaluation]) -> Policy:
    """Of policies that differ only in a rising noise, the last before the first whose noise costs much.

    `play` takes a policy and whether to sample its actions, and always plays the same episodes.
    """
    gentle, returns = policies[0], np.array(play(policies[0], False).returns)
    least = returns.mean() - _EXPLORATION_COST * max(abs(returns.mean()), returns.std())
    for policy in policies[1:]:
        if play(policy, True).mean_return < least:
            break
        gentle = policy
    return gentle


def with_actor_held(algorithm: Algorithm, step: int, total: int) -> Algorithm:
    """The algorithm at `step` of a run whose actor is still at first, and then takes as long to reach its full rate.

    Adam's moments settle meanwhile, so the actor's first steps are not the large ones of a new optimiser.
    """
    hold = min(total // 10, _LONGEST_HOLD)
    share = np.float32(np.clip(step / hold - 1, 0, 1) if hold else 1)
    if isinstance(algorithm, TRPOSettings):
        return algorithm.with_floats({"max_kl": share**2 * algorithm.max_kl})
    if isinstance(algorithm, VPGSettings):
        return algorithm.with_floats({"policy_learning_rate": share * algorithm.policy_learning_rate})
    if isinstance(algorithm, ProximalSettings):
        rate, own = algorithm.learning_rate, algorithm.critic_learning_rate
        return algorithm.with_floats(
            {"learning_rate": share * rate, "critic_learning_rate": rate if own is None else own}
        )
    return algorithm
