"""Reading a log from arrays: a NumPy archive, or a Minari data set on this machine."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from upswing.core.errors import StorageError, describe_exception, import_extra
from upswing.core.leaves import Role
from upswing.core.spaces import MASK_KEY, Layout
from upswing.storage.log_columns import (
    LABELS,
    SIGNALS,
    RawLog,
    check_columns,
    element_columns,
    mask_columns,
    match_columns,
)


def read_npz(path: Path, observation: Layout, action: Layout, masked: bool) -> RawLog:
    """The log in an archive that has an array for each leaf, or one for each of its columns."""
    if not zipfile.is_zipfile(path):
        raise StorageError(f"{path} is not a NumPy archive, or is cut short. Write it with numpy.savez.")
    elements = _elements(observation, "observation") | _elements(action, "action")
    required = list(elements)
    elements |= {MASK_KEY: mask_columns(action)} if masked else {}
    with np.load(path, allow_pickle=False) as archive:
        header = archive.files
        whole = match_columns(header, list(elements))
        parts = {leaf: [leaf] if _is_whole(leaf, whole, header) else names for leaf, names in elements.items()}
        found = match_columns(header, [name for names in parts.values() for name in names])
        needed = [name for leaf in required for name in parts[leaf]]
        notes = check_columns(path, header, found, needed, parts.get(MASK_KEY, []))
        arrays = {name: _load(path, archive, header[at[0]], name in LABELS) for name, at in found.items()}
    rows = len(np.atleast_1d(arrays[needed[-1]]))

    def take(name: str, size: int) -> np.ndarray:
        array = arrays[name]
        if array.shape[:1] != (rows,) or array.size != rows * size:
            raise StorageError(
                f"'{header[found[name][0]]}' in {path} has shape {array.shape}, but needs {rows} rows of {size}. "
                "Give every array one row a step, with episodes end to end and without their final observations."
            )
        return array.reshape(rows, size)

    blocks = {
        leaf: np.concatenate([take(name, len(elements[leaf]) // len(names)) for name in names], axis=1)
        for leaf, names in parts.items()
        if names and names[0] in arrays
    }
    return RawLog(
        {leaf.name: blocks[name] for leaf, name in zip(observation.leaves, required, strict=False)},
        {leaf.name: blocks[name] for leaf, name in zip(action.leaves, _elements(action, "action"), strict=True)},
        blocks.get(MASK_KEY),
        {name: take(name, 1)[:, 0] for name in SIGNALS if name in arrays},
        lambda row: f"index {row}",
        notes,
    )


def minari_root() -> Path:
    """Where Minari keeps data sets. Its own function for this would create the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def minari_folder(name: str | os.PathLike[str]) -> Path:
    """The folder that holds a data set's metadata.json, from the data set's own folder or its id."""
    path = Path(name).expanduser()
    if not path.is_dir():
        path = minari_root() / name
    if not path.is_dir():
        raise StorageError(f"There is no Minari data set in {path}. To fetch it, run: minari download {name}")
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file():
            return folder
    raise StorageError(f"{path} is a folder, but no Minari data set: it has no data/metadata.json. Name a log's file.")


def read_minari(source: Any, observation: Layout, action: Layout, masked: bool) -> RawLog:
    """The log in a `MinariDataset`, or in the one that a folder or an id names. Nothing is downloaded."""
    dataset = _open_minari(minari_folder(source)) if isinstance(source, str | os.PathLike) else source
    roles: tuple[tuple[Role, Layout, object], ...] = (
        ("observation", observation, dataset.observation_space),
        ("action", action, dataset.action_space),
    )
    for role, layout, space in roles:
        own = Layout.of(space, role, [leaf.name for leaf in layout.leaves if leaf.path and _has(space, leaf.path)])
        if [(x.path, x.shape) for x in own.leaves] != [(x.path, x.shape) for x in layout.leaves]:
            raise StorageError(f"The data set's {role} is {own}, but the env's is {layout}. Use the env that made it.")
    try:
        episodes = list(dataset.iterate_episodes())
    except (OSError, KeyError, ValueError) as error:
        raise StorageError(f"The Minari data set {source} is damaged: {describe_exception(error)}") from error
    if not episodes:
        raise StorageError(f"The Minari data set {source} has no episodes.")
    lengths = [len(episode.rewards) for episode in episodes]

    def joined(arrays: list[Any]) -> np.ndarray:
        """An episode's observations and infos have one more row than it has steps."""
        return np.concatenate([np.reshape(x[:n], (n, -1)) for x, n in zip(arrays, lengths, strict=True) if n])

    holders = [x.observations if _has(x.observations, (MASK_KEY,)) else x.infos or {} for x in episodes]
    has_masks = masked and all(MASK_KEY in holder for holder in holders)
    ids, steps = np.repeat([x.id for x in episodes], lengths), np.concatenate([np.arange(n) for n in lengths])
    fields = {"reward": "rewards", "terminated": "terminations", "truncated": "truncations"}
    signals = {name: joined([getattr(x, field) for x in episodes])[:, 0] for name, field in fields.items()}
    return RawLog(
        {leaf.name: joined([leaf.find(x.observations) for x in episodes]) for leaf in observation.leaves},
        {leaf.name: joined([leaf.find(x.actions) for x in episodes]) for leaf in action.leaves},
        joined([holder[MASK_KEY] for holder in holders]) if has_masks else None,
        signals | {"episode": ids, "step": steps},
        lambda row: f"step {steps[row]} of episode {ids[row]}",
    )


def _open_minari(folder: Path) -> Any:
    minari = import_extra("minari", "minari", "A Minari data set")
    try:
        # To find a space that is not stated, Minari would import and run whatever env the file names.
        if {"observation_space", "action_space"} <= json.loads((folder / "metadata.json").read_bytes()).keys():
            return minari.MinariDataset(folder)
    except Exception as error:
        raise StorageError(f"Minari cannot open {folder}: {describe_exception(error)}") from error
    raise StorageError(f"The data set in {folder} does not state its spaces. Save it again with a newer Minari.")


def _has(nested: Any, path: tuple[str | int, ...]) -> bool:
    try:
        for key in path:
            nested = nested[key]
    except (KeyError, IndexError, TypeError, AssertionError):
        return False
    return True


def _elements(layout: Layout, role: Role) -> dict[str, list[str]]:
    """The names of each leaf's columns, by the name of an array that holds them all."""
    columns = element_columns(layout, role)
    return {f"{role}.{leaf.name}" if leaf.path else role: columns[leaf.name] for leaf in layout.leaves}


def _is_whole(leaf: str, found: dict[str, list[int]], header: list[str]) -> bool:
    """Whether an array holds all of a leaf, and not just its element 0."""
    return leaf in found and (leaf.endswith("0") or not header[found[leaf][0]].rstrip("]").endswith("0"))


def _load(path: Path, archive: Any, name: str, may_be_text: bool) -> np.ndarray:
    try:
        array = np.asarray(archive[name])
    except ValueError:
        raise StorageError(
            f"'{name}' in {path} holds Python objects, and reading those could run code. Save arrays of numbers, "
            "with one for each key of a Dict, such as 'observation.level'."
        ) from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise StorageError(f"{path} is damaged: {error}. Save it again.") from None
    if array.dtype.kind not in "fiub" and not may_be_text:
        raise StorageError(f"'{name}' in {path} holds {array.dtype} values. Save it as numbers.")
    return array
