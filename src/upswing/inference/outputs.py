"""The files that an evaluation can write: a record of every step, and the comparison page."""

import contextlib
import csv
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from upswing.analysis.comparison import Comparison
from upswing.analysis.formatting import csv_cell
from upswing.collect.evaluate import Evaluator
from upswing.collect.players import Playable
from upswing.core.errors import SettingError, StorageError
from upswing.core.traces import Trace, Traces
from upswing.core.types import PathLike, Table
from upswing.envs.adapters.base import OpenEnv
from upswing.settings.constraints import parse_constraints
from upswing.storage.files import destination, replacing, write_atomically, writing

_MOST_COLUMNS = 16_384
"""As many as a spreadsheet has."""
_MOST_DRAWN_ELEMENTS = 512
# A user's own log may have some of a record's columns, so the whole header must be one.
_RECORD_MARK = rb'\Aepisode,step,(player,)?"?observation.*,reward,terminated,truncated(,"?info\..*)?\n'
_PAGE_MARK = b'<meta name="upswing" content="comparison">'


@dataclass(frozen=True)
class Outputs:
    record: Path | None
    report: Path | None
    plot: Sequence[str]

    @classmethod
    def checked(cls, record: PathLike | None, report: PathLike | None, plot: Sequence[str]) -> "Outputs":
        """Refuse a path that cannot be written, or that holds a file of another kind."""
        if plot and report is None:
            raise SettingError("plot chooses what the page draws, so give --report FILE.html (report=) too.")
        return cls(
            None if record is None else _checked(record, "record", ".csv", _RECORD_MARK),
            None if report is None else _checked(report, "comparison page", ".html", _PAGE_MARK),
            [plot] if isinstance(plot, str) else plot,
        )

    def check_env(self, env: OpenEnv) -> None:
        if self.record and env.is_multi_agent:
            raise SettingError(f"record needs an env with one agent, and {env.name} has several.")
        if self.record and (size := sum(leaf.size for leaf in env.spec.observation.leaves)) > _MOST_COLUMNS:
            raise SettingError(
                f"The observation of {env.name} has {size:,} elements, and a record holds at most {_MOST_COLUMNS:,}. "
                "To keep what the episodes look like, use `upswing play --video`."
            )

    def new_traces(self, players: int) -> list[Traces]:
        most_elements = _MOST_COLUMNS if self.record else _MOST_DRAWN_ELEMENTS
        return [Traces(most_elements) for _ in range(players if self.record or self.report else 0)]

    def write_record(self, result: Comparison, traces: Sequence[Traces]) -> None:
        """Write an episode at a time. A cell is empty where a player did not read a key, or a step gave no field."""
        if not self.record:
            return
        firsts = [own[0] for own in traces]
        parts = [x.observation for x in firsts] + [x.mask for x in firsts] + [x.action for x in firsts]
        header = ["episode", "step", *["player"] * (len(traces) - 1)]
        header += [*dict.fromkeys(name for part in parts for name in part), "reward", "terminated", "truncated"]
        header += sorted({f"info.{name}" for player in result.players for name in player.info})
        with replacing(self.record) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(header)
            for player, own in zip(result.players, traces, strict=True):
                for episode in range(len(own)):
                    cells = _cells(own[episode], episode, player.name)
                    blank = [""] * len(cells["step"])
                    writer.writerows(zip(*(cells.get(name, blank) for name in header), strict=True))

    def write_report(self, result: Comparison, traces: Sequence[Traces], arguments: Table) -> None:
        if self.report:
            # Matplotlib takes a while to import.
            from upswing.analysis.comparison_page import comparison_page

            write_atomically(self.report, comparison_page(result, traces, self.plot, arguments))


def compare(
    evaluator: Evaluator, players: dict[str, Playable], episodes: int, key: np.ndarray, env: OpenEnv, page: Path | None
) -> Comparison:
    """Have a policy and then its rival, given by name, play the same episodes, and write any comparison `page`."""
    outputs = Outputs(None, page, ())
    with contextlib.ExitStack() as resources:
        traces = [resources.enter_context(contextlib.closing(own)) for own in outputs.new_traces(len(players))]
        results = {}
        for index, (name, player) in enumerate(players.items()):
            results[name] = evaluator.evaluate(player, episodes, key, traces=traces[index] if page else None)
        repeats = evaluator.repeats(player, results[name], key)
        result = Comparison.of_players(results, env.name, repeats, parse_constraints(env.settings.constraints))
        outputs.write_report(result, traces, {})
    return result


def _checked(given: PathLike, kind: str, suffix: str, mark: bytes) -> Path:
    path = destination(given)
    if path.suffix.lower() != suffix:
        raise SettingError(f"A {kind}'s name must end in {suffix}, and {path} does not.")
    with writing(path):
        if path.exists():
            with path.open("rb") as file:
                if (start := file.read(2**20)) and not re.search(mark, start):
                    raise StorageError(f"{path} is not a {kind} of upswing's, and would be lost. Choose another name.")
        tempfile.TemporaryFile(dir=next(folder for folder in path.absolute().parents if folder.exists())).close()
    return path


def _cells(trace: Trace, episode: int, player: str) -> dict[str, Sequence[object]]:
    steps = np.arange(len(trace.reward))
    last = steps == steps[-1]
    ends = {"terminated": last & trace.terminated, "truncated": last & (not trace.terminated)}
    cells = {name: _as_text(column) for name, column in (trace.columns() | ends | {"step": steps}).items()}
    return {**cells, "episode": [episode] * len(steps), "player": [csv_cell(player)] * len(steps)}


def _as_text(column: np.ndarray) -> list[str]:
    """The shortest text that gives each number back in its own dtype."""
    text = (column.astype(int) if column.dtype == bool else column).astype(str)
    return np.where(np.isnan(column), "", text).tolist()
