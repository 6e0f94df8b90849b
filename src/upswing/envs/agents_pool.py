"""PettingZoo parallel envs stepped one after another. A group's lanes are its agents, env by env."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from upswing.core.errors import EnvError
from upswing.core.spaces import MASK, STATE, Arrays
from upswing.envs.contract import Fault, Transition, find_fault, one_number
from upswing.envs.groups import AgentGroups
from upswing.envs.local_pool import EnvList, LocalPool, Origin, close_env


class TeamTransition(NamedTuple):
    groups: dict[str, Transition]
    """A lane is valid if its agent was there to act."""
    over: np.ndarray
    """For each env, whether its last agent has left."""

    @property
    def observation(self) -> dict[str, Arrays]:
        return {name: moved.observation for name, moved in self.groups.items()}

    @property
    def dropped(self) -> np.ndarray:
        return next(iter(self.groups.values())).dropped.reshape(len(self.over), -1)[:, 0]


class AgentsPool(EnvList):
    """As a `Pool`, but by group. A group's actions are [env, agent, ...]. An odd seed starts with the sides swapped."""

    def __init__(self, envs: list[Any], roster: AgentGroups, owned: bool = True) -> None:
        super().__init__(envs, owned)
        self.roster, self._swapped = roster, [False] * len(envs)
        self._known = {agent for group in roster.groups.values() for agent in group.agents}

    def reset(self, seeds: list[Any], active: np.ndarray | None = None) -> dict[str, Arrays]:
        observation = {name: moved.observation for name, moved in self._blank().items()}
        for index in self._chosen(active):
            self._reset_env(index, observation, bool((seeds[index] or 0) % 2), seeds[index])
        return self._checked(observation)

    def origin(self) -> Origin:
        return super().origin()._replace(swapped=self._swapped[0])

    def reset_to(self, origin: Origin) -> dict[str, Arrays]:
        self._rewind(origin)
        observation = {name: moved.observation for name, moved in self._blank().items()}
        self._reset_env(0, observation, origin.swapped, origin.seed)
        return self._checked(observation)

    def step(self, actions: dict[str, Arrays], active: np.ndarray | None = None) -> TeamTransition:
        moved, over = self._blank(), np.zeros(self.lanes, bool)
        for index in self._chosen(active):
            try:
                self._step_env(index, actions, moved, counted=active is None)
                over[index] = not self.envs[index].agents
            except Exception as error:
                raise Fault.of(error, "step", index) from error
        observation = self._checked(
            {name: one.final_observation for name, one in moved.items()},
            {name: one.reward for name, one in moved.items()},
        )
        if active is None and over.any():
            observation = {name: {key: a.copy() for key, a in arrays.items()} for name, arrays in observation.items()}
            for index in np.flatnonzero(over).tolist():
                self._reset_env(index, observation, not self._swapped[index])
            self._checked(observation)
        return TeamTransition({name: one._replace(observation=observation[name]) for name, one in moved.items()}, over)

    def save(self) -> list[str] | None:
        states = super().save()
        return states and [json.dumps(pair) for pair in zip(states, self._swapped, strict=True)]

    def restore(self, states: list[str]) -> None:
        own, swapped = zip(*map(json.loads, states), strict=True)
        super().restore(list(own))
        self._swapped = list(swapped)

    def _step_env(self, index: int, actions: dict[str, Arrays], into: dict[str, Transition], counted: bool) -> None:
        env = self.envs[index]
        acting, given = set(env.agents), {}
        for name, agent, place, _ in self._seats(index):
            if agent in acting:
                rows = {key: array[index] for key, array in actions[name].items()}
                given[agent] = self.roster.groups[name].layouts.action.join_row(rows, place)
        result = self._step_one(index, given)
        if not all(isinstance(part, Mapping) for part in result):
            raise EnvError("each part of the result must be a dict by agent")
        observations, rewards, terminations, truncations, infos = result
        staying, state = self._present(env), self._state(env)
        for name, agent, _, lane in self._seats(index):
            moved, ended = into[name], agent not in staying
            if agent in acting:
                cut = bool(one_number(truncations.get(agent, False), "truncated")) and agent in observations
                # An agent that leaves with no flag and no last observation has nothing to bootstrap from.
                died = bool(one_number(terminations.get(agent, False), "terminated")) or (ended and not cut)
                if (died or cut) and not ended:
                    raise EnvError(f"{agent} has terminated or been truncated, but is still in env.agents")
                moved.reward[lane] = one_number(rewards.get(agent, 0), "reward")
                moved.terminated[lane], moved.truncated[lane], moved.valid[lane] = died, cut, True
                if counted and name in self.roster.learners:
                    self._info.add(infos.get(agent, {}), ended, self._histories[index, agent])
            if not ended or (agent in acting and agent in observations):
                self._write(name, agent, (env, observations, infos, state), moved.final_observation, lane, ended)

    def _reset_env(self, index: int, into: dict[str, Arrays], swapped: bool, seed: int | None = None) -> None:
        env, self._swapped[index] = self.envs[index], swapped and self.roster.two_sided
        try:
            observations, infos = self._reset_one(index, seed)
            if not (present := self._present(env)):
                raise EnvError("env.agents is empty")
            seen = env, observations, infos, self._state(env)
            for name, agent, _, lane in self._seats(index):
                if agent in present:
                    self._write(name, agent, seen, into[name], lane, ended=False)
                else:
                    for key, blank in self.roster.groups[name].layouts.blank(1).items():
                        into[name][key][lane] = blank[0]
        except Exception as error:
            raise Fault.of(error, "reset", index) from error

    def _write(self, name: str, agent: Any, seen: tuple[Any, ...], into: Arrays, lane: int, ended: bool) -> None:
        (env, observations, infos, state), layouts = seen, self.roster.groups[name].layouts
        if agent not in observations:
            raise EnvError(f"{agent} is in env.agents, but has no observation")
        # In a turn-based game made parallel, a player who waits has an empty mask, and its action is ignored.
        waits = getattr(getattr(env, "aec_env", None), "agent_selection", agent) != agent
        try:
            layouts.write(None, observations[agent], infos.get(agent), into, lane, ended or waits, state)
        except EnvError as error:
            raise EnvError(f"for {agent}, {error}") from error
        if waits and layouts.mask and not into[MASK][lane].any():
            into[MASK][lane, np.cumsum(layouts.action.choices) - 1] = True

    def _present(self, env: Any) -> set[Any]:
        for agent in (present := set(env.agents)) - self._known:
            raise EnvError(f"{agent} is in env.agents, but not in possible_agents")
        return present

    def _state(self, env: Any) -> Any:
        leaves = next(iter(self.roster.groups.values())).layouts.observation.leaves
        return env.state() if leaves[-1].name == STATE else None

    def _seats(self, index: int) -> Iterator[tuple[str, Any, int, int]]:
        """Each agent of one env: its group, itself, its place in the group, and its lane."""
        for name, agents in self.roster.seats(self._swapped[index]).items():
            for place, agent in enumerate(agents):
                yield name, agent, place, index * len(agents) + place

    def _blank(self) -> dict[str, Transition]:
        blank = {}
        for name, group in self.roster.groups.items():
            lanes = self.lanes * len(group.agents)
            observation = group.layouts.blank(lanes)
            blank[name] = Transition(observation, observation, np.zeros(lanes), *np.zeros((3, lanes), bool))
        return blank

    def _checked(self, observation: dict[str, Arrays], rewards: Any = None) -> dict[str, Arrays]:
        for name, group in self.roster.groups.items():
            if fault := find_fault(group.layouts.observation, rewards and rewards[name], observation[name]):
                index, place = divmod(fault[0][0], len(group.agents))
                raise Fault(f"for {self.roster.seats(self._swapped[index])[name][place]}, {fault[1]}", index)
        return observation


def by_env(actions: Arrays, envs: int) -> Arrays:
    """A group's actions from one row per lane to [env, agent, ...]."""
    return {name: array.reshape(envs, -1, *array.shape[1:]) for name, array in actions.items()}


def local_pool(envs: list[Any], layouts: Any, owned: bool = True) -> Any:
    """The pool for envs of one agent, given their `AgentSpec`, or of several, given their `AgentGroups`."""
    return (AgentsPool if isinstance(layouts, AgentGroups) else LocalPool)(envs, layouts, owned)


def make_pool(maker: Any, lanes: int, layouts: Any) -> Any:
    """A local pool of new envs. If one cannot be made, the earlier ones are closed."""

    def make() -> Any:
        try:
            return maker.make()
        except EnvError as error:
            raise Fault(str(error), broke=error.__cause__ is not None) from error.__cause__

    envs = []
    with contextlib.ExitStack() as on_failure:
        for _ in range(lanes):
            envs.append(make())
            on_failure.callback(close_env, envs[-1])
        on_failure.pop_all()
    pool = local_pool(envs, layouts)
    pool.make = make
    return pool


def dropped_step(layouts: Any, observation: Any, envs: int) -> Any:
    """What stands for a step in envs that gave up their episodes, and have begun new ones with `observation`."""
    if isinstance(layouts, AgentGroups):
        groups = layouts.groups.items()
        moved = {name: dropped_step(g.layouts, observation[name], envs * len(g.agents)) for name, g in groups}
        return TeamTransition(moved, np.ones(envs, bool))
    no, yes = np.zeros(envs, bool), np.ones(envs, bool)
    return Transition(observation, observation, np.zeros(envs), terminated=no, truncated=yes, valid=no)
