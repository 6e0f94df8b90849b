"""What the columns of metrics.csv are, so that a report can tell a user's own from those that upswing logs."""

from collections.abc import Collection

from upswing.core.types import Table

DIAGNOSTICS = (
    "episode_length", "kl", "clip_fraction", "entropy", "explained_variance", "policy_loss", "value_loss",
    "penalty_weight", "kl_weight", "step_fraction", "buffer_samples",
)  # fmt: skip
_OTHERS = (
    "step", "episode_return", "episodes", "eval_return", "seconds", "cpu_seconds", "compile_seconds", "env_restarts",
    "td_error", "novelty", "reward_scale", "step_rejected", "gradient_steps", "learning_rate", "eval_episodes",
    "eval_length", "actor_pace", "update_share", "reward_unit",
)  # fmt: skip
_PREFIXES = ("info/", "final_info/", "constraint/", "training_constraint/", "multiplier/")


def after(columns: Collection[str], *prefixes: str) -> list[str]:
    """The distinct names that follow any of the prefixes and a slash."""
    return list(
        dict.fromkeys(rest for start, _, rest in (x.partition("/") for x in columns) if rest and start in prefixes)
    )


def own_metrics(columns: Collection[str], settings: Table) -> list[str]:
    """The columns that the user's algorithm or callback logged. With several groups of agents, each ends in /GROUP."""
    # A scheduled setting has a column too, and a schedule is stored as text.
    known = {*DIAGNOSTICS, *_OTHERS, *(name for name, value in settings.items() if isinstance(value, str))}
    known |= {f"{name}/{group}" for group in after(columns, "episodes") for name in known}
    return [name for name in columns if name not in known and not name.startswith(_PREFIXES)]
