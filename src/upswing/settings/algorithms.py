"""The settings of the built-in algorithms, with their checks. Every float among them also takes a schedule.

They stand apart from the algorithms so that `--help` and reports need no JAX. Each docstring is a title in `--help`.
"""

import inspect
import math
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Literal, NamedTuple, Self

from upswing.core import references
from upswing.core.errors import SettingError, nearest
from upswing.core.types import Table
from upswing.settings.fields import Code, inherited, load_code, setting
from upswing.settings.schedule import Schedule

DEFAULT_ALGORITHM = "penalty-ppo"
SURROGATES = ("clip", "kl-adaptive", "kl-fixed", "none")
SURROGATE_ARGUMENTS = ("ratio", "advantage", "kl", "clip_range", "kl_weight")


class SampleReuse(NamedTuple):
    """How many old samples an algorithm keeps, how many an update draws, and how many it waits for at first."""

    stored: int = 0
    drawn: int = 0
    warm_up: int = 0


@dataclass(frozen=True)
class AlgorithmSettings:
    """Every algorithm"""

    network_defaults: ClassVar[Table] = {}
    """The network settings for which it has defaults of its own."""
    remedies: ClassVar[dict[str, str]] = {
        "large updates": "learning_rate or epochs",
        "large KL": "learning_rate or epochs, or set target_kl",
        "large batch": "num_envs or rollout_steps",
        "large networks": "hidden_sizes",
    }
    """For each problem that a message may report, the settings that it advises to lower."""
    healthy_clip_fraction: ClassVar[float] = 0.4
    healthy_kl: ClassVar[float] = 0.1

    num_envs: int = setting(8, "Envs stepped side by side.", at_least=1)
    rollout_steps: int = setting(256, "Steps of each env between updates.", at_least=1)
    gamma: float = setting(0.99, "The discount γ.", at_least=0, at_most=1)
    returns: Literal["gae", "monte-carlo"] = setting(
        "gae", "gae bootstraps from the critic; monte-carlo sums the rewards to go and never bootstraps."
    )
    gae_lambda: float = setting(0.9, "GAE's λ: 0 trusts the critic, 1 the rewards.", at_least=0, at_most=1)
    scale_rewards: bool = setting(True, "Divide rewards by the running deviation of the discounted return.")
    clip_rewards: bool = setting(False, "Learn from each reward's sign. Reported returns stay raw.")
    focus: bool = setting(True, "upswing's own: standardise each update over the samples that it learns from.")
    weigh_features: bool = setting(True, "upswing's own: turn down features that are sparse, or prove to be noise.")
    normalise_advantages: bool = setting(True, "Give advantages zero mean and unit variance.")
    entropy_weight: float = setting(0.0, "The weight of the entropy bonus.", at_least=0)
    noise_correlation: float | None = setting(
        None, "How much of one step's exploration noise stays for the next, such as 0.9.", at_least=0, at_most=1
    )
    novelty_weight: float | None = setting(
        None, "The weight of a bonus for unfamiliar states, where 1 matches the scaled rewards.", at_least=0
    )
    learning_rate: float = setting(
        Schedule("linear:1e-3:0"), "The step size (in vpg and trpo, the critic's).", at_least=0
    )
    epochs: int = setting(10, "Passes over each rollout (in vpg and trpo, the critic's).", at_least=1, at_most=10**6)
    minibatch_size: int = setting(128, "The most samples in one gradient step.", at_least=2)
    max_grad_norm: float | None = setting(0.5, "Clip the gradient to this norm; none for no clip.", above=0)
    optimiser: object = setting("adam", "adam, or a function from a learning rate to an Optax optimiser: optax:adamw.")
    adam_epsilon: float = setting(1e-5, "The ε of the optimiser adam.", above=0)

    @property
    def adaptive(self) -> tuple[str, ...]:
        """The float settings that a rule changes after each update. Each starts at the user's value, and is logged."""
        return ()

    @property
    def reuse(self) -> SampleReuse:
        return SampleReuse()

    @property
    def focuses_on_rollout(self) -> bool:
        """Whether the stages apply `focus`. An algorithm that learns from other samples applies it to those itself."""
        return self.focus

    def for_run(self, steps: int) -> Self:
        """The settings with any defaults filled in that depend on the run's length."""
        return self

    def validate(self) -> None:
        """Raise a `SettingError` for settings that cannot work together. It runs before anything compiles."""
        if self.optimiser == "adam":
            return
        try:
            if not hasattr(references.load(self.optimiser)(1e-3), "update"):
                raise TypeError("It gave no optimiser.")
        except Exception as error:
            raise SettingError(
                "optimiser is adam, or a function that makes an Optax optimiser from a learning rate: optax:adamw, or "
                f"in Python optax.adamw, and not optax.adamw(1e-3). {error}"
            ) from error


@dataclass(frozen=True)
class PacedSettings(AlgorithmSettings):
    """Every algorithm but trpo"""

    actor_pace: ClassVar[float] = 1.0
    """The share of its learning rate that the actor takes. It is adapted to keep `kl_limit`, and is not a setting."""

    kl_limit: float | None = setting(
        0.04, "upswing's own: slow the actor while its updates exceed this KL; none for never.", above=0
    )

    @property
    def adaptive(self) -> tuple[str, ...]:
        return ("actor_pace",)


@dataclass(frozen=True)
class ProximalSettings(PacedSettings):
    """ppo, penalty-ppo and penalty-ppo-replay"""

    surrogate: Code = setting("clip", "clip, kl-adaptive, kl-fixed, none, or your own function.")
    clip_range: float = setting(0.2, "The clipped surrogate's ε.", at_least=0)
    kl_weight: float = setting(1.0, "β, the KL penalty's weight; kl-adaptive starts from it.", at_least=0)
    adaptive_kl_target: float = setting(0.01, "The KL that kl-adaptive steers towards.", above=0)
    target_kl: float | None = setting(None, "End an update after the epoch in which the KL passes this.", above=0)
    shared_trunk: bool = setting(False, "The critic reads the actor's hidden layers.")
    target_entropy: float | None = setting(
        None, "Hold each action's entropy at or above this level, where 1 is a uniform policy's.", above=0, at_most=1
    )
    critic_learning_rate: float | None = setting(None, "The critic's step size; none for the actor's.", at_least=0)
    critic_epochs: int = setting(0, "Passes for the critic alone, before the joint ones.", at_least=0, at_most=10**6)

    @property
    def adaptive(self) -> tuple[str, ...]:
        return super().adaptive + (("kl_weight",) if self.surrogate == "kl-adaptive" else ())

    def validate(self) -> None:
        super().validate()
        own = load_code("surrogate", self.surrogate, SURROGATES)
        for name in inspect.signature(own).parameters if own else ():
            if name not in SURROGATE_ARGUMENTS:
                offered, hint = ", ".join(SURROGATE_ARGUMENTS), nearest(name, SURROGATE_ARGUMENTS)
                raise SettingError(f"A surrogate takes any of {offered}, but not '{name}'. {hint}")


@dataclass(frozen=True)
class PPOSettings(ProximalSettings):
    """ppo"""

    value_weight: float = setting(0.5, "The weight of the critic's squared error.", at_least=0)


@dataclass(frozen=True)
class PenaltySettings(ProximalSettings):
    """penalty-ppo and penalty-ppo-replay"""

    value_samples: int = setting(
        2, "N, the actions averaged into V̂; 0 takes the mode alone. A Discrete space is summed exactly.", at_least=0
    )
    penalty_weight: float = setting(0.5, "λ, the weight of the critic's squared error, or its first value.", above=0)
    penalty_rule: Literal["gradients", "losses", "fixed"] = setting(
        "gradients", "What λ keeps in balance: the two gradient norms, the two losses, or nothing."
    )
    min_penalty_weight: float = setting(0.1, "The least λ that a rule may choose.", above=0)
    max_penalty_weight: float = setting(1e3, "The greatest λ that a rule may choose.", above=0)
    freeze_actor_above: float | None = setting(None, "Hold the actor still while td_error is above this.", above=0)
    freeze_actor_below: float | None = setting(None, "Hold the actor still while td_error is below this.", above=0)
    freeze_critic_above: float | None = setting(None, "Hold the critic still while td_error is above this.", above=0)
    freeze_critic_below: float | None = setting(None, "Hold the critic still while td_error is below this.", above=0)
    gradient_penalty: float | None = setting(None, "The weight of Q's squared slope in the critic's loss.", at_least=0)

    @property
    def adaptive(self) -> tuple[str, ...]:
        return super().adaptive + (() if self.penalty_rule == "fixed" else ("penalty_weight",))

    @property
    def freezes(self) -> dict[str, tuple[float, float]]:
        """For each part that can be frozen, the greatest and the least TD error at which it moves."""
        limits = {
            "actor": (self.freeze_actor_above, self.freeze_actor_below),
            "critic": (self.freeze_critic_above, self.freeze_critic_below),
        }
        return {
            part: (math.inf if above is None else above, 0 if below is None else below)
            for part, (above, below) in limits.items()
            if above is not None or below is not None
        }

    def validate(self) -> None:
        super().validate()
        if self.min_penalty_weight > self.max_penalty_weight:
            raise SettingError("min_penalty_weight must be at most max_penalty_weight.")
        for part, (above, below) in self.freezes.items():
            if above <= below:
                raise SettingError(f"freeze_{part}_above must be over freeze_{part}_below, or the {part} never moves.")


@dataclass(frozen=True)
class PenaltyPPOSettings(PenaltySettings):
    """penalty-ppo"""

    shared_trunk: bool = inherited(PenaltySettings, "shared_trunk", True)
    critic: Literal["q", "v"] = setting("q", "q learns Q(s, a) and averages it into V̂; v learns V(s).")
    live_advantage: bool = setting(True, "Take the baseline from the critic as it is at each gradient step.")
    baseline_gradient: bool = setting(True, "The literal objective: a live advantage also moves the critic.")


@dataclass(frozen=True)
class ReplaySettings(PenaltySettings):
    """penalty-ppo-replay"""

    network_defaults: ClassVar[Table] = {"hidden_sizes": (128, 128), "activation": "normalised-relu"}
    remedies: ClassVar[dict[str, str]] = {
        "large updates": "learning_rate or update_ratio",
        "large KL": "learning_rate or update_ratio",
        "large batch": "num_envs, rollout_steps or update_ratio",
        "large networks": "hidden_sizes or critic_sizes",
        "large buffer": "buffer_size",
    }
    # The actor follows a smooth critic up to the clip, so half its samples are clipped in a healthy run.
    healthy_clip_fraction: ClassVar[float] = 0.7
    healthy_kl: ClassVar[float] = 0.3

    rollout_steps: int = inherited(PenaltySettings, "rollout_steps", 16)
    gamma: float = inherited(PenaltySettings, "gamma", Schedule("linear:0.99:0.997"))
    gae_lambda: float = inherited(PenaltySettings, "gae_lambda", 0.7)
    learning_rate: float = inherited(PenaltySettings, "learning_rate", Schedule("linear:6e-4:0"))
    critic_learning_rate: float | None = inherited(
        PenaltySettings, "critic_learning_rate", Schedule("linear:2e-3:1e-4")
    )
    epochs: int = inherited(PenaltySettings, "epochs", 1)
    minibatch_size: int = inherited(PenaltySettings, "minibatch_size", 256)
    kl_limit: float | None = inherited(PenaltySettings, "kl_limit", 0.1)
    max_grad_norm: float | None = inherited(PenaltySettings, "max_grad_norm", None)
    adam_epsilon: float = inherited(PenaltySettings, "adam_epsilon", 1e-8)
    target_entropy: float | None = inherited(PenaltySettings, "target_entropy", Schedule("exponential:0.6:0.2"))
    value_samples: int = inherited(PenaltySettings, "value_samples", 0)
    penalty_rule: Literal["gradients", "losses", "fixed"] = inherited(PenaltySettings, "penalty_rule", "fixed")
    update_ratio: int = setting(96, "Samples replayed for each new one: more CPU, for fewer env steps.", at_least=1)
    buffer_size: int = setting(200_000, "The newest samples that are kept, rounded up to whole rollouts.", at_least=1)
    warm_up_steps: int | None = setting(
        None, "First steps, in which only the critic learns. Left out: 6% of steps, and at most 15000.", at_least=0
    )
    recency: float = setting(2.0, "How much replay favours new samples; 0 draws all alike.", at_least=0)
    # One antithetic pair alone would give a Gaussian's spread no gradient.
    actor_samples: int = setting(
        4, "Actions compared in each state, 4 or more. A Discrete space is summed exactly.", at_least=4
    )
    centring_weight: float = setting(
        Schedule("linear:0.06:0"), "How hard a bounded action is pulled to the middle of its range.", at_least=0
    )
    critic_sizes: tuple[int, ...] = setting((128, 128), "Widths of the critic's hidden layers.", at_least=1)
    forecast_weight: float | None = setting(
        10.0,
        "The weight of the critic's forecast of each step, against its TD error; none for no forecast.",
        at_least=0,
    )

    @property
    def reuse(self) -> SampleReuse:
        drawn = self.update_ratio * self.num_envs * self.rollout_steps
        return SampleReuse(self.buffer_size, drawn, self.warm_up_steps or 0)

    @property
    def focuses_on_rollout(self) -> bool:
        return False

    def for_run(self, steps: int) -> Self:
        wanted = self.warm_up_steps
        if wanted is not None and wanted >= steps:
            raise SettingError(
                f"warm_up_steps ({wanted:,}) must be under steps ({steps:,}), or nothing would be learned."
            )
        return replace(self, warm_up_steps=min(steps * 6 // 100, 15_000) if wanted is None else wanted)

    def validate(self) -> None:
        super().validate()
        if self.returns != "gae":
            raise SettingError("penalty-ppo-replay replays parts of episodes, so its returns must be gae.")
        if self.target_kl is not None and self.epochs == 1:
            raise SettingError("target_kl ends an update between epochs, so it needs epochs over 1.")


@dataclass(frozen=True)
class VPGSettings(PacedSettings):
    """vpg"""

    policy_learning_rate: float = setting(
        Schedule("linear:1e-2:0"), "The step size of the one policy step per rollout.", at_least=0
    )
    policy_momentum: float = setting(0.5, "The β₁ of the optimiser adam for that step.", at_least=0, at_most=0.99)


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
    "penalty-ppo-replay": ReplaySettings,
}


def built_in_behind(algorithm: type | Table) -> str | None:
    """The name of the built-in algorithm that a class derives from, or whose own settings a stored config has."""
    if isinstance(algorithm, type):
        return next((name for name, group in BUILT_IN.items() if issubclass(algorithm, group)), None)
    if algorithm.get("algo") in BUILT_IN:
        return algorithm["algo"]
    known = algorithm.keys() | {field.name for field in fields(AlgorithmSettings)}
    return next((name for name, group in BUILT_IN.items() if all(x.name in known for x in fields(group))), None)
