"""What a search may vary, between Optuna's parameters and our settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna import distributions

from upswing.core.errors import SettingError, nearest
from upswing.storage.config_file import read_toml, tidy_settings
from upswing.training.config import Config

_RANGE_KEYS = ("low", "high", "log", "anneal")


@dataclass(frozen=True)
class Dimension:
    distribution: distributions.BaseDistribution
    choices: list[Any] | None = None
    anneal: bool = False

    @classmethod
    def parse(cls, name: str, spec: Any, whole: bool) -> "Dimension":
        if isinstance(spec, list | tuple) and spec:
            # The sampler can tell that neighbours are alike only if it is given their order.
            if all(type(choice) in (int, float) for choice in spec):
                return cls(distributions.IntDistribution(0, len(spec) - 1), sorted(spec))
            return cls(distributions.CategoricalDistribution(range(len(spec))), list(spec))
        if not (isinstance(spec, dict) and all(type(spec.get(end)) in (int, float) for end in ("low", "high"))):
            raise SettingError(
                f"In a search space, {name} is a list of values or a range: {{ low = 0.1, high = 1.0 }}."
            )
        for key in spec.keys() - set(_RANGE_KEYS):
            raise SettingError(f"The range of {name} has no '{key}'. {nearest(key, _RANGE_KEYS)}")
        try:
            kind: Any = distributions.IntDistribution if whole else distributions.FloatDistribution
            return cls(kind(spec["low"], spec["high"], log=bool(spec.get("log"))), anneal=bool(spec.get("anneal")))
        except ValueError as error:
            raise SettingError(f"The range of {name} is not valid: {error}") from error

    def value(self, parameter: Any) -> Any:
        if self.choices is not None:
            return self.choices[parameter]
        rounded = parameter if isinstance(parameter, int) else float(f"{parameter:.4g}")
        return f"linear:{rounded}:0" if self.anneal else rounded

    def parameter(self, value: Any) -> Any:
        """The parameter that stands for a setting's value, or None if it lies outside."""
        if self.choices is not None:
            value = list(value) if isinstance(value, tuple) else value
            return self.choices.index(value) if value in self.choices else None
        low, high = self.extremes
        return type(low)(value) if isinstance(value, int | float) and low <= value <= high else None

    @property
    def extremes(self) -> list[Any]:
        """The parameters to check, so that no trial can be refused."""
        bounded: Any = self.distribution
        return [bounded.low, bounded.high] if self.choices is None else list(range(len(self.choices)))


def read_space(source: Any, config: Config) -> dict[str, Any]:
    """The user's table, or the default one less whatever the user has fixed."""
    if source is None:
        tables = read_toml(Path(__file__).with_name("search_spaces.toml"))
        own = tables.get(config.algo, {}) if isinstance(config.algo, str) else {}
        space = {name: spec for name, spec in (tables["all"] | own).items() if name not in config.given}
        if "rollout_steps" in space:
            space["rollout_steps"] = _within_budget(space["rollout_steps"], config)
    else:
        path = None if isinstance(source, dict) else Path(source).expanduser()
        space = tidy_settings(read_toml(path) if path else source, Path(), "The search space")
    for name in space.keys() & {"env", "algo", "seed", "steps", *config.given}:
        raise SettingError(f"{name} is fixed for the whole search, so it cannot be in the search space.")
    if not space:
        raise SettingError("There is nothing left to tune. Fix fewer settings, or give a search space.")
    return space


def _within_budget(lengths: list[int], config: Config) -> list[int]:
    """Steps round up to whole rollouts, and no trial should win by taking more of them than the defaults."""

    def steps_with(length: int) -> int:
        return config.run.steps + -config.run.steps % (length * config.algorithm.num_envs)

    own = config.algorithm.rollout_steps
    return [length for length in lengths if steps_with(length) <= 1.02 * steps_with(own)] or [own]


def dimensions(space: dict[str, Any], config: Config) -> dict[str, Dimension]:
    defaults = config.values()
    return {name: Dimension.parse(name, spec, type(defaults.get(name)) is int) for name, spec in space.items()}
