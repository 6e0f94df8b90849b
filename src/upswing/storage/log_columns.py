"""The columns of a log: which name stands for which element of a space, and the form in which readers give them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from upswing.core.errors import StorageError
from upswing.core.leaves import Role
from upswing.core.spaces import MASK_KEY, Layout

SIGNALS = {
    "reward": ("rewards", "rews"),
    "terminated": ("terminations", "terminals", "terminal"),
    "truncated": ("truncations", "timeouts", "timeout"),
    "done": ("dones",),
    "episode_start": ("episode_starts",),
    "episode": ("episodes", "episode_id", "episode_ids"),
    "step": ("steps",),
    "time": ("timestamp", "timestamps", "time_stamp", "datetime", "date_time"),
    "date": (),
    "player": (),
}
"""The columns that a log may have beside its observations and actions, each with its other names."""
LABELS = ("episode", "time", "date", "player")
"""The signals that may be text."""
_PREFIXES = {"observation": "observations|observation|obs", "action": "actions|action|acts"}
_UNIT = re.compile(r"\s*(\([^()]*[^()\d\s,][^()]*\)|\[[^][]*[^][\d\s,][^][]*\])$")


@dataclass
class RawLog:
    """A log as its file has it. A number that could not be read is NaN."""

    observation: dict[str, np.ndarray]
    """By leaf, each of shape [rows, the leaf's size]. The action is likewise."""
    action: dict[str, np.ndarray]
    mask: np.ndarray | None
    signals: dict[str, np.ndarray]
    place: Callable[[int], str]
    """Where the user finds a row, such as "line 12"."""
    notes: list[str] = field(default_factory=list)


def element_columns(layout: Layout, role: Role) -> dict[str, list[str]]:
    """The names of each leaf's columns, by the leaf's name."""
    return {leaf.name: Layout((leaf,)).columns(role) for leaf in layout.leaves}


def mask_columns(action: Layout) -> list[str]:
    return [f"{MASK_KEY}[{option}]" for option in range(action.options)]


def match_columns(header: Sequence[str], wanted: Sequence[str]) -> dict[str, list[int]]:
    """The positions in `header` of those `wanted` names and `SIGNALS` that it has.

    Exact names are matched first, then other spellings, then names without their prefix. A column that could stand
    for two names is given to neither.
    """
    exact = [name.strip() for name in header]
    loose = [_plain(name) for name in exact]
    without_unit = [_plain(_UNIT.sub("", name)) for name in exact]
    full = [(name, _plain(name)) for name in wanted]
    # One element is written with an index about as often as without.
    full += [(name, _plain(f"{name}[0]")) for name in wanted if not name.endswith("]")]
    bare = [(name, name.partition(".")[2]) for name in wanted if "." in name]
    plain_bare = [(name, _plain(short)) for name, short in bare]
    signals = [(name, spelling) for name, others in SIGNALS.items() for spelling in (name, *others)]
    rounds = [(exact, [(name, name) for name in wanted]), (loose, full), (without_unit, full), (exact, bare)]
    rounds += [(loose, plain_bare), (without_unit, plain_bare), *((without_unit, [pair]) for pair in signals)]
    # A capital T is a temperature.
    rounds.append((exact, [("time", "t")]))
    found: dict[str, list[int]] = {}
    for spelled, pairs in rounds:
        claims: dict[str, set[str]] = {}
        for name, spelling in pairs:
            if name not in found:
                claims.setdefault(spelling, set()).add(name)
        taken = {position for positions in found.values() for position in positions}
        for position, spelling in enumerate(spelled):
            if position not in taken and len(names := claims.get(spelling, set())) == 1:
                found.setdefault(next(iter(names)), []).append(position)
    return found


def check_columns(
    source: object, header: Sequence[str], found: dict[str, list[int]], required: Sequence[str], mask: Sequence[str]
) -> list[str]:
    """Refuse a header that lacks a column or has one twice. The result is a note on any columns that are not used."""
    required = [*required, *(mask if found.keys() & set(mask) else ())]
    if missing := [name for name in required if name not in found]:
        raise StorageError(
            f"{source} has no column for {listed(missing)}. It has {listed([x for x in header if x.strip()])}. "
            "Name the columns as `upswing evaluate --record` does."
        )
    for name, positions in found.items():
        if len(positions) > 1:
            both = " and ".join(f"'{header[position]}' (column {position + 1})" for position in positions[:2])
            raise StorageError(f"{source} has two columns for {name}: {both}. Remove or rename one.")
    used = {positions[0] for positions in found.values()}
    unused = [name.strip() for position, name in enumerate(header) if position not in used]
    for name in filter(re.compile(r"(observation|action)\[\d").match, unused):
        raise StorageError(f"{source} has a column '{name}', but the env has no such element. Is it another env's log?")
    ignored = [name for name in unused if name and not name.startswith("info.")]
    return [f"These columns are ignored: {listed(ignored)}."] if ignored else []


def listed(names: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(repr(name.strip()[:60]) for name in names[:most]) or "none"
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def _plain(name: str) -> str:
    """A name without its case and punctuation, so that `Obs_0` and `observation[0]` are the same."""
    name = re.sub(r"[\W_]+", "_", name.casefold()).strip("_").replace("action_masks", MASK_KEY)
    for role, spellings in _PREFIXES.items():
        name = re.sub(rf"^(?:{spellings})(?:_|(?=\d)|$)", f"{role}_", name)
    return name.rstrip("_")
