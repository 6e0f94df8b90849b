"""The agents of a PettingZoo parallel env, sorted into the groups that each share one policy."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from upswing.core.errors import EnvError, SettingError, describe_exception
from upswing.core.spaces import MASK_KEY, STATE, Layout, Leaf
from upswing.envs.spec import AgentSpec, first_info
from upswing.settings.run import EnvSettings

SHARED, OPPONENT = "all", "opponent"


@dataclass(frozen=True)
class Group:
    agents: tuple[Any, ...]
    layouts: AgentSpec


@dataclass(frozen=True)
class AgentGroups:
    groups: dict[str, Group]
    two_sided: bool = False
    """The groups are the policy and its opponent, which change sides after each episode."""

    @property
    def learners(self) -> dict[str, Group]:
        return {name: group for name, group in self.groups.items() if not (self.two_sided and name == OPPONENT)}

    def seats(self, swapped: bool) -> dict[str, tuple[Any, ...]]:
        """The agents that each group plays."""
        agents = [group.agents for group in self.groups.values()]
        return dict(zip(self.groups, agents[::-1] if swapped else agents, strict=True))


def read_roster(env: Any, name: str, settings: EnvSettings, keys: Mapping[str, tuple[str, ...]]) -> AgentGroups:
    """`keys` are the observation keys of the agents for which they are not the settings' own."""
    agents, infos = list(env.possible_agents), first_info(env)
    if not agents or len(set(map(str, agents))) < len(agents):
        raise EnvError(f"{name}.possible_agents must name each agent that can ever appear, once.")

    def layouts(agent: Any) -> AgentSpec:
        own = dataclasses.replace(settings, observation_keys=keys.get(str(agent), settings.observation_keys))
        try:
            spaces = env.observation_space(agent), env.action_space(agent)
        except Exception as error:
            raise EnvError(f"{name} gives no spaces for {agent}: {describe_exception(error)}") from error
        # An agent that joins later is taken to be like those that are there at the start.
        known = [infos[agent]] if agent in infos else infos.values()
        has_mask = any(isinstance(info, Mapping) and MASK_KEY in info for info in known)
        return AgentSpec.of(*spaces, own, lambda: "info" if has_mask else None)

    each = {agent: layouts(agent) for agent in agents}
    if settings.central_critic:
        state = _state_leaf(env, name)
        each = {a: dataclasses.replace(x, observation=Layout((*x.observation.leaves, state))) for a, x in each.items()}
    if settings.self_play or settings.opponent:
        if settings.sharing == "none":
            raise SettingError("self_play and opponent train one policy for both sides, so sharing cannot be none.")
        return _two_sides(each, name)
    if settings.sharing == "all":
        _require_alike(each, f"sharing = all needs the agents of {name} to have the same spaces")
        return AgentGroups({SHARED: Group(tuple(agents), each[agents[0]])})
    return AgentGroups(
        _by_name(each) if settings.sharing == "group" else {str(a): Group((a,), each[a]) for a in agents}
    )


def _by_name(each: dict[Any, AgentSpec]) -> dict[str, Group]:
    """Namesakes whose spaces differ are groups under their first agents' names."""
    found: dict[tuple[str, AgentSpec], list[Any]] = {}
    for agent, layouts in each.items():
        found.setdefault((re.sub(r"[\W_]*\d+$", "", str(agent)) or "agent", layouts), []).append(agent)
    stems = [stem for stem, _ in found]
    return {
        stem if stems.count(stem) == 1 else str(agents[0]): Group(tuple(agents), layouts)
        for (stem, layouts), agents in found.items()
    }


def _two_sides(each: dict[Any, AgentSpec], name: str) -> AgentGroups:
    _require_alike(each, f"self_play and opponent need the agents of {name} to have the same spaces")
    sides = [(agent,) for agent in each] if len(each) == 2 else [group.agents for group in _by_name(each).values()]
    if len(sides) != 2 or len(sides[0]) != len(sides[1]):
        raise SettingError(
            f"self_play and opponent need two agents, or two groups of one size, but {name} has "
            f"{', '.join(map(str, each))}. Without them, all the groups learn against each other."
        )
    layouts = next(iter(each.values()))
    return AgentGroups({SHARED: Group(sides[0], layouts), OPPONENT: Group(sides[1], layouts)}, two_sided=True)


def _require_alike(each: dict[Any, AgentSpec], rule: str) -> None:
    (first, like), *rest = each.items()
    for agent, layouts in rest:
        if layouts != like:
            raise SettingError(
                f"{rule}, but {first} has ({like.policy}; {like.action}) and {agent} has "
                f"({layouts.policy}; {layouts.action}), or other bounds."
            )


def _state_leaf(env: Any, name: str) -> Leaf:
    try:
        state = np.asarray(env.state())
        if state.dtype.kind not in "fiub" or not state.size:
            raise TypeError(f"it gave {state!r:.60}")
    except Exception as error:
        raise SettingError(
            f"central_critic needs {name}.state() to give an array of numbers: {describe_exception(error)}"
        ) from error
    return Leaf(STATE, (), False, state.shape, state.dtype.name, (), ())
