"""The settings of the built-in algorithms. Every float among them also takes a schedule."""

from dataclasses import dataclass
from typing import Literal

from upswing.settings.fields import Code, setting
from upswing.settings.schedule import Schedule

DEFAULT_ALGORITHM = "penalty-ppo"

_SHARED_TRUNK = "The critic reads the actor's hidden layers. Left out: on for penalty-ppo, and off for ppo."


@dataclass(frozen=True)
class AlgorithmSettings:
    """Every algorithm"""

    num_envs: int = setting(8, "Envs stepped side by side.", at_least=1)
    rollout_steps: int = setting(256, "Steps of each env between updates.", at_least=1)
    gamma: float = setting(0.99, "The discount γ.", at_least=0, at_most=1)
    returns: Literal["gae", "monte-carlo"] = setting(
        "gae", "gae bootstraps from the critic; monte-carlo sums the rewards to go and never bootstraps."
    )
    gae_lambda: float = setting(0.95, "GAE's λ: 0 trusts the critic, 1 the rewards.", at_least=0, at_most=1)
    scale_rewards: bool = setting(True, "Divide rewards by the running deviation of the discounted return.")
    focus: bool = setting(True, "Make each update in the units of its own rollout, where those are finer.")
    normalise_advantages: bool = setting(True, "Give advantages zero mean and unit variance.")
    entropy_weight: float = setting(0.0, "The weight of the entropy bonus.", at_least=0)
    learning_rate: float = setting(Schedule("linear:1e-3:0"), "Adam's step size (in trpo, the critic's).", at_least=0)
    epochs: int = setting(10, "Passes over each rollout (in vpg and trpo, the critic's).", at_least=1, at_most=10**6)
    minibatch_size: int = setting(128, "The most samples in one gradient step.", at_least=2)
    max_grad_norm: float | None = setting(0.5, "Clip the gradient to this norm; none for no clip.", above=0)
    adam_epsilon: float = setting(1e-5, "Adam's ε.", above=0)


@dataclass(frozen=True)
class ProximalSettings(AlgorithmSettings):
    """ppo and penalty-ppo"""

    surrogate: Code = setting("clip", "clip, kl-adaptive, kl-fixed, none, or your own function.")
    clip_range: float = setting(0.2, "The clipped surrogate's ε.", at_least=0)
    kl_weight: float = setting(1.0, "β, the KL penalty's weight; kl-adaptive starts from it.", at_least=0)
    adaptive_kl_target: float = setting(0.01, "The KL that kl-adaptive steers towards.", above=0)
    target_kl: float | None = setting(None, "End an update after the epoch in which the KL passes this.", above=0)
    shared_trunk: bool = setting(False, _SHARED_TRUNK)


@dataclass(frozen=True)
class PPOSettings(ProximalSettings):
    """ppo"""

    value_weight: float = setting(0.5, "The weight of the critic's squared error.", at_least=0)


@dataclass(frozen=True)
class PenaltyPPOSettings(ProximalSettings):
    """penalty-ppo"""

    shared_trunk: bool = setting(True, _SHARED_TRUNK)
    critic: Literal["q", "v"] = setting("q", "q learns Q(s, a) and averages it into V̂; v learns V(s).")
    value_samples: int = setting(2, "N, the actions averaged into V̂. A Discrete space is summed exactly.", at_least=1)
    live_advantage: bool = setting(True, "Take the baseline from the critic as it is at each gradient step.")
    baseline_gradient: bool = setting(True, "The literal objective: a live advantage also moves the critic.")
    penalty_weight: float = setting(0.5, "λ, the weight of the critic's squared error, or its first value.", above=0)
    penalty_rule: Literal["gradients", "losses", "fixed"] = setting(
        "gradients", "What λ keeps in balance: the two gradient norms, the two losses, or nothing."
    )
    min_penalty_weight: float = setting(0.1, "The least λ that a rule may choose.", above=0)
    max_penalty_weight: float = setting(1e3, "The greatest λ that a rule may choose.", above=0)


@dataclass(frozen=True)
class VPGSettings(AlgorithmSettings):
    """vpg"""

    policy_learning_rate: float = setting(
        Schedule("linear:1e-2:0"), "Adam's step size for the one policy step per rollout.", at_least=0
    )


@dataclass(frozen=True)
class TRPOSettings(AlgorithmSettings):
    """trpo"""

    max_kl: float = setting(0.01, "δ, the trust region's size.", above=0)
    cg_iterations: int = setting(10, "Conjugate-gradient iterations.", at_least=1, at_most=10**6)
    cg_damping: float = setting(0.1, "Added to the Fisher matrix's diagonal.", at_least=0)
    backtrack_steps: int = setting(10, "Step lengths that the line search tries.", at_least=1, at_most=10**6)
    backtrack_ratio: float = setting(0.8, "Each length over the one before.", above=0, at_most=1)


BUILT_IN: dict[str, type[AlgorithmSettings]] = {
    "vpg": VPGSettings,
    "trpo": TRPOSettings,
    "ppo": PPOSettings,
    "penalty-ppo": PenaltyPPOSettings,
}
