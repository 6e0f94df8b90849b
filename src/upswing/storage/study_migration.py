"""Reading the studies and searches that upswing 0.1 stored, so that their runs are kept and not done again."""

import hashlib
import inspect
from collections.abc import Iterable
from types import CodeType

import cloudpickle
import numpy as np

from upswing.core import references
from upswing.core.types import Table

KEPT_DEFAULTS = "kept_defaults"
"""In an identity, the settings that still have their defaults of 0.1."""
# Those that have changed since.
_DEFAULTS = {"gae_lambda": 0.95}
_REPLAY_DEFAULTS = {"gamma": "linear:0.992:0.997", "target_entropy": "exponential:1.0:0.2", "focus": False}


def is_from_0_1(settings: Table) -> bool:
    return not settings.keys() & {"deliver", "controller"}


def in_present_terms(stored: Table, present: Table) -> Table:
    """Stored settings, with `present`'s value wherever 0.1 asked for the same run in other words."""
    if not is_from_0_1(stored):
        return stored
    # 0.1 always delivered the last policy, had to state a cap, and ignored initial_std in a warm start.
    synonyms = {"deliver": "last"}
    if stored.get("eval_max_steps") == 10_000:
        synonyms["eval_max_steps"] = "none"
    if stored.get("warm_start", "none") != "none":
        synonyms["initial_std"] = "none"
    return stored | {name: value for name, value in synonyms.items() if present.get(name) == value}


def earlier_defaults(identity: Table) -> Table:
    """The settings that a stored study or search took from 0.1's defaults, and whose defaults have changed since."""
    if not is_from_0_1(identity):
        return identity.get(KEPT_DEFAULTS, {})
    defaults = _REPLAY_DEFAULTS if "forecast_weight" in identity else _DEFAULTS
    return {name: value for name, value in defaults.items() if identity.get(name) == value}


def code_digest_in_0_1(file_digests: bytes, objects: Iterable[object]) -> str | None:
    """The digest that 0.1 stored for these files and Python objects. It covered only part of each object."""
    content = file_digests + b"".join(map(_describe, objects))
    return hashlib.sha256(content).hexdigest()[:16] if content else None


def compile_seconds_in_0_1(seconds: np.ndarray, total: float) -> np.ndarray:
    """An estimate of the time spent compiling up to each row of metrics, of which 0.1 kept only the `total`.

    The total goes to the rows that took longer than usual, the slowest first.
    """
    durations = np.diff(seconds, prepend=0)
    excess = np.maximum(durations - (np.median(durations[1:]) if len(durations) > 1 else 0), 0)
    order, compiling = np.argsort(-excess), np.empty_like(excess)
    compiling[order] = np.diff(np.minimum(np.cumsum(excess[order]), total), prepend=0)
    return np.cumsum(compiling)


def _describe(value: object) -> bytes:
    """A class pickles differently in each process, so its attributes stand for it."""
    if not inspect.isclass(value):
        return cloudpickle.dumps(value)
    own = [base for base in value.__mro__ if references.is_placeholder(references.name_of(base))]
    parts = [(name, part) for base in own for name, part in vars(base).items() if inspect.isfunction(part)]
    plain = [(k, v) for base in own for k, v in vars(base).items() if not k.startswith("_") and not callable(v)]
    return repr([[(name, _bytecode(part.__code__), part.__defaults__) for name, part in parts], plain]).encode()


def _bytecode(code: CodeType) -> tuple[object, ...]:
    constants = [_bytecode(constant) if inspect.iscode(constant) else constant for constant in code.co_consts]
    return code.co_code, code.co_names, constants
