"""Atari games, preprocessed as in Mnih et al. 2015. As Machado et al. 2018 advise, an episode is a whole game."""

import gymnasium
from gymnasium.envs.registration import EnvSpec

from upswing.core.errors import SettingError, import_extra
from upswing.core.types import Table

FRAME_STACK = 4
_FRAMES_PER_STEP = 4


def shows_atari_screen(spec: EnvSpec, kwargs: Table) -> bool:
    is_atari = "ale_py" in str(spec.entry_point) and "AtariEnv" in str(spec.entry_point)
    # A spec with wrappers has its own preprocessing.
    return is_atari and not spec.additional_wrappers and (spec.kwargs | kwargs).get("obs_type") != "ram"


def time_limit(spec: EnvSpec, kwargs: Table) -> int | None:
    frames = (spec.kwargs | kwargs).get("max_num_frames_per_episode")
    return -(-frames // _FRAMES_PER_STEP) if frames else None


def make_atari(spec: EnvSpec, kwargs: Table) -> gymnasium.Env:
    if kwargs.get("frameskip", 1) != 1:
        raise SettingError("The Atari protocol takes 4 frames a step. To set frameskip, turn atari_protocol off.")
    import_extra("cv2", "atari", spec.id)
    ale = import_extra("ale_py", "atari", spec.id)
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Warning)
    # The id's own skip would multiply with the wrapper's.
    kwargs = kwargs | {"frameskip": 1, "obs_type": "grayscale"}
    game = gymnasium.make(spec, disable_env_checker=True, **kwargs)
    game.metadata = game.metadata | {"render_fps": 60 // _FRAMES_PER_STEP}
    has_noop = game.unwrapped.get_action_meanings()[0] == "NOOP"  # type: ignore[attr-defined]
    noops = 30 if has_noop and isinstance(game.action_space, gymnasium.spaces.Discrete) else 0
    return gymnasium.wrappers.AtariPreprocessing(game, noop_max=noops, frame_skip=_FRAMES_PER_STEP)
