"""The settings that a search may vary, and the mapping between their values and Optuna's parameters."""

from dataclasses import dataclass
from pathlib import Path

from optuna import distributions

from upswing.core.errors import SettingError, nearest
from upswing.core.types import PathLike, Table
from upswing.settings.literals import refuse_grouped
from upswing.settings.schedule import Schedule
from upswing.storage.config_file import read_toml, tidy_settings
from upswing.training.config import Config

_RANGE_KEYS = ("low", "high", "log", "anneal")


@dataclass(frozen=True)
class Dimension:
    """The values that one setting may take. With `choices`, Optuna's parameter is an index into them."""

    distribution: distributions.BaseDistribution
    choices: list[object] | None = None
    anneal: bool = False

    @classmethod
    def parse(cls, name: str, spec: object, whole: bool) -> "Dimension":
        """Read a list of values or a range. A range is of integers if `whole`."""
        if isinstance(spec, list | tuple) and spec:
            # The sampler can tell that neighbours are alike only if it is given their order.
            if all(map(_is_number, spec)):
                return cls(distributions.IntDistribution(0, len(spec) - 1), sorted(spec))
            return cls(distributions.CategoricalDistribution(range(len(spec))), list(spec))
        if not (isinstance(spec, dict) and all(_is_number(spec.get(end)) for end in ("low", "high"))):
            raise SettingError(
                f"In a search space, {name} is a list of values or a range: {{ low = 0.1, high = 1.0 }}."
            )
        for key in spec.keys() - set(_RANGE_KEYS):
            raise SettingError(f"The range of {name} has no '{key}'. {nearest(key, _RANGE_KEYS)}")
        for key in ("log", "anneal"):
            if not isinstance(spec.get(key, False), bool):
                raise SettingError(f"In the range of {name}, {key} is true or false, with no quotes.")
        try:
            for end in ("low", "high") if whole else ():
                refuse_grouped(spec[end])
            kind = distributions.IntDistribution if whole else distributions.FloatDistribution
            return cls(kind(spec["low"], spec["high"], log=bool(spec.get("log"))), anneal=bool(spec.get("anneal")))
        except ValueError as error:
            raise SettingError(f"The range of {name} is not valid: {error}") from error

    def value(self, parameter: float) -> object:
        """The setting's value for a parameter. With `anneal` it is a schedule that falls from there to 0."""
        if self.choices is not None:
            return self.choices[int(parameter)]
        rounded = parameter if isinstance(parameter, int) else float(f"{parameter:.4g}")
        return f"linear:{rounded}:0" if self.anneal else rounded

    def parameter(self, value: object) -> float | None:
        """The parameter that stands for a setting's value, or None if it lies outside."""
        if self.choices is not None:
            value = list(value) if isinstance(value, tuple) else value
            return self.choices.index(value) if value in self.choices else None
        low, high = self.extremes
        return type(low)(value) if isinstance(value, int | float) and low <= value <= high else None

    @property
    def extremes(self) -> list[float]:
        """The parameters to check, so that no trial can be refused."""
        if self.choices is not None:
            return list(range(len(self.choices)))
        assert isinstance(self.distribution, distributions.IntDistribution | distributions.FloatDistribution)
        return [self.distribution.low, self.distribution.high]


def read_space(source: PathLike | Table, config: Config) -> Table:
    """The search space in a file or a table, once it is known to vary nothing that is fixed."""
    source = source if isinstance(source, dict) else Path(source).expanduser()
    space = tidy_settings(source if isinstance(source, dict) else read_toml(source), Path(), "The search space")
    for name in space.keys() & {"env", "algo", "seed", "steps", *config.given}:
        raise SettingError(f"{name} is fixed for the whole search, so it cannot be in the search space.")
    if not space:
        cause = f"{source} names no setting." if isinstance(source, Path) else ""
        cause = cause or "Fix fewer settings, or give a search space."
        raise SettingError(f"There is nothing left to tune. {cause}")
    return space


def dimensions(space: Table, config: Config) -> dict[str, Dimension]:
    defaults = config.values()
    return {name: Dimension.parse(name, spec, type(defaults.get(name)) is int) for name, spec in space.items()}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool | Schedule)
