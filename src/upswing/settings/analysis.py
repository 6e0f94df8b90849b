"""How a report compares runs. A study file gives these in its [analysis] table."""

from dataclasses import dataclass
from typing import Literal

from upswing.core.errors import SettingError, nearest
from upswing.core.types import Table
from upswing.settings.fields import setting, settings_of


@dataclass(frozen=True)
class AnalysisSettings:
    """Analysis"""

    baseline: str | None = setting(None, "The variant that the others are compared with. Left out: the first.")
    score: Literal["final", "training"] = setting(
        "final", "final is the delivered policy's deterministic return; training is the last 100 training episodes'."
    )
    time: Literal["wall", "cpu"] = setting("wall", "The curves' time. cpu leaves out any worker processes of the envs.")
    thresholds: dict[str, float] = setting({}, "The return that counts as reached, as ENV=RETURN.")
    random_returns: dict[str, float] = setting({}, "The return that is normalised to 0, as ENV=RETURN.")
    published: dict[str, float] = setting({}, "A normalised score to show beside a variant's, as VARIANT=SCORE.")


def parse_analysis(values: Table) -> Table:
    """Check and convert the analysis settings that are in `values`."""
    known = settings_of(AnalysisSettings)
    for name in values.keys() - known.keys():
        raise SettingError(f"There is no analysis setting '{name}'. {nearest(name, known)}")
    return {name: known[name].parse(_as_table(v) if known[name].is_collection else v) for name, v in values.items()}


def _as_table(value: object) -> object:
    """Make a table from the NAME=NUMBER items of a flag. An env's or a variant's name may hold any character."""
    return dict(str(item).rpartition("=")[::2] for item in value) if isinstance(value, list) else value
