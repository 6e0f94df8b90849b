"""Algorithms by name."""

import inspect

from upswing.algorithms.algorithm import Algorithm
from upswing.algorithms.penalty_ppo import PenaltyPPO
from upswing.algorithms.ppo import PPO
from upswing.algorithms.replay.algorithm import PenaltyPPOReplay
from upswing.algorithms.trpo import TRPO
from upswing.algorithms.vpg import VPG
from upswing.core import references
from upswing.core.errors import SettingError, nearest
from upswing.settings.fields import Code

ALGORITHMS: dict[str, type[Algorithm]] = {
    "vpg": VPG,
    "trpo": TRPO,
    "ppo": PPO,
    "penalty-ppo": PenaltyPPO,
    "penalty-ppo-replay": PenaltyPPOReplay,
}


def find_algorithm(algo: Code) -> type[Algorithm]:
    """The class for a built-in name, a `file.py:Class`, or a class."""
    if isinstance(algo, str) and not references.is_reference(algo):
        if algo not in ALGORITHMS:
            raise SettingError(
                f"There is no algorithm '{algo}': it is one of {', '.join(ALGORITHMS)}, or file.py:Class. "
                + nearest(algo, ALGORITHMS)
            )
        return ALGORITHMS[algo]
    found, name = references.load(algo), references.short_name(algo)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise SettingError(f"algo must be a subclass of upswing.extend.Algorithm, and {name} is not.")
    if inspect.isabstract(found):
        raise SettingError(f"The algorithm {name} must define {' and '.join(sorted(found.__abstractmethods__))}.")
    if inspect.get_annotations(found) and "__dataclass_fields__" not in vars(found):
        raise SettingError(f"The algorithm {name} declares settings, so it needs @dataclass(frozen=True).")
    return found
