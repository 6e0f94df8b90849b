"""An env's agents, sorted into groups that each share one policy. A single agent is one group of one."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from upswing.core.errors import SettingError
from upswing.core.seeding import child_key, env_seeds
from upswing.envs.spec import AgentSpec
from upswing.settings.run import EnvSettings

if TYPE_CHECKING:  # Workers import this module, and start faster without JAX.
    from upswing.core.rollout import Rollout

ALL, OPPONENT = "all", "opponent"
Agents = tuple[Hashable, ...]


@dataclass(frozen=True)
class AgentGroup:
    agents: Agents
    spec: AgentSpec


@dataclass(frozen=True)
class AgentGroups:
    """The groups of one env. Its last three methods hold all that training does differently for a multi-agent env."""

    by_name: dict[str, AgentGroup]
    multi_agent: bool = True
    two_sided: bool = False
    """The groups are the policy and its opponent, which change sides after each episode."""

    @classmethod
    def single(cls, spec: AgentSpec) -> "AgentGroups":
        return cls({ALL: AgentGroup(("agent",), spec)}, multi_agent=False)

    @property
    def learners(self) -> dict[str, AgentGroup]:
        return {name: group for name, group in self.by_name.items() if not (self.two_sided and name == OPPONENT)}

    def swaps_sides(self, seed: int | None) -> bool:
        """Whether an episode with this seed is played with the sides swapped, as it is for an odd one."""
        return self.two_sided and bool((seed or 0) % 2)

    def agents(self, swapped: bool) -> dict[str, Agents]:
        """The agents that each group plays."""
        agents = [group.agents for group in self.by_name.values()]
        return dict(zip(self.by_name, agents[::-1] if swapped else agents, strict=True))

    def seeds(self, key: np.ndarray, count: int) -> list[int]:
        """Seeds for `count` envs or episodes. With several agents they are even and odd in turn, to play both sides."""
        return with_parities(env_seeds(key, count), range(count)) if self.multi_agent else env_seeds(key, count)

    def learner_keys(self, key: np.ndarray) -> dict[str, np.ndarray]:
        """An independent random key for each group that learns."""
        return {name: child_key(key, index) if self.multi_agent else key for index, name in enumerate(self.learners)}

    def count_steps(self, rollouts: Mapping[str, "Rollout"]) -> int:
        """The env steps in the groups' rollouts. Padding is no step for one agent, but an absent agent's env steps."""
        name, rollout = next(iter(rollouts.items()))
        valid = np.asarray(rollout.valid)
        return valid.size // len(self.by_name[name].agents) if self.multi_agent else int(np.count_nonzero(valid))


def with_parities(seeds: Iterable[int], others: Iterable[int | None]) -> list[int]:
    """Each seed, made even or odd like its counterpart in `others`, so that both pick the same side of a game."""
    return [seed & ~1 | (other or 0) % 2 for seed, other in zip(seeds, others, strict=True)]


def group_agents(specs: dict[Hashable, AgentSpec], settings: EnvSettings, env_name: str) -> AgentGroups:
    """Sort the agents of a multi-agent env as the settings `sharing`, `self_play` and `opponent` say."""
    if settings.self_play or settings.opponent:
        if settings.sharing == "none":
            raise SettingError("self_play and opponent train one policy for both sides, so sharing cannot be none.")
        return _two_sides(specs, env_name)
    if settings.sharing == "all":
        spec = _common_spec(specs, f"sharing = all needs the agents of {env_name} to have the same spaces")
        return AgentGroups({ALL: AgentGroup(tuple(specs), spec)})
    if settings.sharing == "group":
        return AgentGroups(_group_by_name(specs))
    return AgentGroups({str(agent): AgentGroup((agent,), spec) for agent, spec in specs.items()})


def _group_by_name(specs: dict[Hashable, AgentSpec]) -> dict[str, AgentGroup]:
    """Group `runner_0` and `runner_1` as `runner`. If their spaces differ, each part takes its first agent's name."""
    found: dict[tuple[str, AgentSpec], list[Hashable]] = {}
    for agent, spec in specs.items():
        found.setdefault((re.sub(r"[\W_]*\d+$", "", str(agent)) or "agent", spec), []).append(agent)
    stems = [stem for stem, _ in found]
    return {
        stem if stems.count(stem) == 1 else str(agents[0]): AgentGroup(tuple(agents), spec)
        for (stem, spec), agents in found.items()
    }


def _two_sides(specs: dict[Hashable, AgentSpec], env_name: str) -> AgentGroups:
    spec = _common_spec(specs, f"self_play and opponent need the agents of {env_name} to have the same spaces")
    sides = [(agent,) for agent in specs] if len(specs) == 2 else [x.agents for x in _group_by_name(specs).values()]
    if len(sides) != 2 or len(sides[0]) != len(sides[1]):
        raise SettingError(
            f"self_play and opponent need two agents, or two groups of one size, but {env_name} has "
            f"{', '.join(map(str, specs))}. Without them, all the groups learn against each other."
        )
    return AgentGroups({ALL: AgentGroup(sides[0], spec), OPPONENT: AgentGroup(sides[1], spec)}, two_sided=True)


def _common_spec(specs: dict[Hashable, AgentSpec], rule: str) -> AgentSpec:
    (first, common), *rest = specs.items()
    for agent, spec in rest:
        if spec != common:
            raise SettingError(
                f"{rule}, but {first} has ({common.policy}; {common.action}) and {agent} has "
                f"({spec.policy}; {spec.action}), or other bounds."
            )
    return common
