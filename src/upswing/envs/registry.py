"""Gymnasium's ids and specs: finding one, sending it to another process, and making its env."""

import contextlib
import copy
import difflib
import importlib
import re
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, WrapperSpec, load_env_creator

from upswing.core import references
from upswing.core.errors import EnvError, import_extra
from upswing.envs.contract import CostInInfo
from upswing.envs.host.saved_state import layers_of

_VELOCITY_TASKS = [
    EnvSpec(
        f"upswing/{x}Velocity-v0", "upswing.envs.tasks.velocity:SpeedCost", max_episode_steps=1000, kwargs={"robot": x}
    )
    for x in ("HalfCheetah", "Hopper", "Walker2d")
]
OWN_ENVS = {x.id: x for x in (EnvSpec("upswing/Drone-v0", "upswing.envs.tasks.drone:Drone"), *_VELOCITY_TASKS)}
"""upswing's envs with an id. They stay out of Gymnasium's registry, which is global."""
# Packages that register their ids when imported: the module, its extra, and ids that can only be its own.
_PACKAGES = (
    ("ale_py", "atari", r"ALE/.*|\w+NoFrameskip-v\d+"),
    ("minatar.gym", "minatar", r"MinAtar/.*"),
    ("highway_env", "highway", r"(highway|merge|roundabout|parking|intersection|racetrack|u-turn)(-\w+)*-v\d+"),
)
PORT_FROM_GYM = "Port it to Gymnasium, or pass a factory that wraps it in shimmy's GymV21CompatibilityV0."


def find_spec(env_id: str) -> EnvSpec:
    """Gymnasium's spec for `Name-v1`, or for `module:Name-v1`, where importing the module registers it."""
    if env_id in OWN_ENVS:
        return OWN_ENVS[env_id]
    module, _, name = env_id.rpartition(":")
    if module:
        references.import_location(module)
    if name.endswith(".py"):
        raise EnvError(f"Say which class or factory in {name} is the env: {name}:Name.")
    owners = [package for package in _PACKAGES if re.fullmatch(package[2], name)]
    absent = []
    for package, extra, _ in owners or _PACKAGES:
        if _unversioned(name) in map(_unversioned, gymnasium.registry):
            break
        try:
            imported = import_extra(package, extra, name) if owners else importlib.import_module(package)
        except ImportError:
            absent.append(extra)
            continue
        if extra == "minatar" and "MinAtar/Breakout-v1" not in gymnasium.registry:
            imported.register_envs()
    if name not in gymnasium.registry:
        raise EnvError(_why_unknown(name, absent))
    return gymnasium.registry[name]


def portable(spec: EnvSpec) -> EnvSpec:
    """The spec with classes in place of their names. A name such as __main__:Room means nothing in another process."""
    spec = copy.copy(spec)
    spec.entry_point = creator_of(spec)
    spec.additional_wrappers = tuple(map(copy.copy, spec.additional_wrappers))
    for wrapper in spec.additional_wrappers:
        wrapper.entry_point = creator_of(wrapper)
    return spec


def make_from_spec(spec: EnvSpec, **arguments: Any) -> gymnasium.Env:
    """As `gymnasium.make`, which cannot take the wrappers of a portable spec."""
    bare = copy.copy(spec)
    # A pool always resets an env before it steps it, and each wrapper costs time at every step.
    bare.additional_wrappers, bare.order_enforce = (), False
    env = gymnasium.make(bare, disable_env_checker=True, **arguments)
    for layer in layers_of(env):
        if type(layer) is gymnasium.wrappers.TimeLimit:
            layer.env = CostInInfo(layer.env)
    # A spec also lists the wrappers that its entry point applies by itself.
    applied = len(env.spec.additional_wrappers) if spec.additional_wrappers and env.spec else 0
    for wrapper in spec.additional_wrappers[applied:]:
        if wrapper.kwargs is None:
            raise EnvError(f"The spec of {spec.id} lacks the arguments of its wrapper {wrapper.name}. Pass a factory.")
        env = creator_of(wrapper)(env=env, **wrapper.kwargs)
    return env


def creator_of(spec: EnvSpec | WrapperSpec) -> Any:
    """The class or function that the spec of an env or of a wrapper names."""
    return load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point


def _unversioned(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)


def _why_unknown(name: str, absent_extras: list[str]) -> str:
    with contextlib.suppress(Exception):
        sys.modules["gym"].spec(name)
        return f"'{name}' is registered with the old gym package, which Gymnasium does not read. {PORT_FROM_GYM}"
    newest_last = sorted([*OWN_ENVS.values(), *gymnasium.registry.values()], key=lambda spec: spec.version or 0)
    same_name = [spec for spec in newest_last if spec.name.lower() == name.lower().partition("-v")[0]]
    if plain := [spec for spec in same_name if not spec.namespace] or same_name:
        version = name.partition("-v")[2]
        is_older = version.isdigit() and int(version) < (plain[-1].version or 0)
        cause = " That version is from the old gym package, or from an older Gymnasium." if is_older else ""
        return f"There is no env '{name}'.{cause} Did you mean '{plain[-1].id}'?"
    close = difflib.get_close_matches(name, [spec.id for spec in newest_last], n=1, cutoff=0.75)
    guess = f" Did you mean '{close[0]}'?" if close else ""
    extras = f" These extras have more ids, and are not installed: {', '.join(absent_extras)}." if absent_extras else ""
    return (
        f"There is no env '{name}'.{guess} An env from another package is package:Id, and your own is file.py:Name. "
        f"Gymnasium does not know the ids of the old gym package.{extras}"
    )
