"""The adapter for PettingZoo's parallel API, in which every value is a dict by agent."""

import json
import time
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from upswing.core.errors import EnvError, SettingError, describe_exception
from upswing.core.spaces import MASK, MASK_KEY, STATE, Arrays, Layout, Leaf
from upswing.core.types import Table
from upswing.envs.adapters.base import AddFinding, OpenEnv, Timer
from upswing.envs.contract import Fault, Flags, GroupArrays, Pool, Reflex, Step, Transition, one_number
from upswing.envs.groups import AgentGroups, group_agents
from upswing.envs.host.local_pool import LocalPool
from upswing.envs.info import mean_fields
from upswing.envs.spec import AgentSpec, first_info

Observed = tuple[Mapping[Hashable, object], Mapping[str, object], object]
"""One env's observations and infos by agent, and its `state()` if a central critic reads that."""


def has_possible_agents(env: object) -> bool:
    return hasattr(env, "possible_agents")


class PettingZooPool(LocalPool):
    """Every agent that can appear has a lane, which holds padding while the agent is absent."""

    def step(self, actions: GroupArrays, active: Flags | None = None, reflex: Reflex | None = None) -> Step:
        final, done, groups = self._blank(), np.zeros(self.num_envs, bool), {}
        for name, group in self.groups.by_name.items():
            lanes = self.num_envs * len(group.agents)
            groups[name] = Transition(final[name], final[name], np.zeros(lanes), *np.zeros((3, lanes), bool))
        info = self._blank_info(active)
        for index in (indices := self._indices(active)):
            try:
                infos = self._step_env(index, actions, groups)
                staying = set(self.envs[index].agents)
                if active is None:
                    for agent, own in infos.items():
                        self._info[index][agent].add(own, agent not in staying)
                else:
                    info[index] = mean_fields(infos.values())
                done[index] = not staying
            except Exception as error:
                raise Fault.of(error, "step", index) from error
        for name, transition in groups.items():
            self._check(name, final[name], transition.reward)
        if active is None and done.any():
            observations = self._reset_ended(np.flatnonzero(done).tolist(), final)
            groups = {name: transition._replace(observation=observations[name]) for name, transition in groups.items()}
        return Step(groups, done, info, len(indices))

    def save(self) -> list[str] | None:
        states = super().save()
        return states and [json.dumps(pair) for pair in zip(states, self._swapped, strict=True)]

    def restore(self, states: list[str]) -> None:
        own, swapped = zip(*map(json.loads, states), strict=True)
        super().restore(list(own))
        self._swapped = list(swapped)

    def _step_env(self, index: int, actions: GroupArrays, into: dict[str, Transition]) -> dict[Hashable, Table]:
        """Step one env. Gives the `info` of each agent that acted and is not an opponent."""
        acting, lanes = set(self.envs[index].agents), list(self._lanes(index))
        chosen = {
            agent: self.groups.by_name[name].spec.action.join_row(actions[name], lane)
            for name, agent, lane in lanes
            if agent in acting
        }
        result = self._call_step(index, chosen)
        if not all(isinstance(part, Mapping) for part in result):
            raise EnvError("each part of the result must be a dict by agent")
        observations, rewards, terminations, truncations, infos = result
        staying, observed = self._present(index), (observations, infos, self._state(index))
        for name, agent, lane in lanes:
            transition, left = into[name], agent not in staying
            if agent in acting:
                truncated = bool(one_number(truncations.get(agent, False), "truncated")) and agent in observations
                # An agent that leaves with no flag and no last observation has nothing to bootstrap from.
                terminated = bool(one_number(terminations.get(agent, False), "terminated")) or (left and not truncated)
                if (terminated or truncated) and not left:
                    raise EnvError(f"{agent} has terminated or been truncated, but is still in env.agents")
                transition.reward[lane], transition.valid[lane] = one_number(rewards.get(agent, 0), "reward"), True
                transition.terminated[lane], transition.truncated[lane] = terminated, truncated
            if not left or (agent in acting and agent in observations):
                self._write(index, name, agent, observed, transition.final_observation, lane, left)
        learners = self.groups.learners
        return {agent: infos.get(agent, {}) for name, agent, _ in lanes if agent in acting and name in learners}

    def _write_reset(self, index: int, observation: Any, info: Mapping[str, object], into: GroupArrays) -> None:
        if not (present := self._present(index)):
            raise EnvError("env.agents is empty")
        observed = observation, info, self._state(index)
        for name, agent, lane in self._lanes(index):
            if agent in present:
                self._write(index, name, agent, observed, into[name], lane, left=False)
            else:
                for key, blank in self.groups.by_name[name].spec.blank(1).items():
                    into[name][key][lane] = blank[0]

    def _write(self, index: int, name: str, agent: Any, seen: Observed, into: Arrays, lane: int, left: bool) -> None:
        (observations, infos, state), spec = seen, self.groups.by_name[name].spec
        if agent not in observations:
            raise EnvError(f"{agent} is in env.agents, but has no observation")
        # In a turn-based game made parallel, a player who waits has an empty mask, and its action is ignored.
        waits = getattr(getattr(self.envs[index], "aec_env", None), "agent_selection", agent) != agent
        try:
            for leaf in spec.observation.leaves:
                Layout((leaf,)).write(state if leaf.name == STATE else observations[agent], into, lane)
            spec.write_mask(None, observations[agent], infos.get(agent), into, lane, left or waits)
        except EnvError as error:
            raise EnvError(f"for {agent}, {error}") from error
        if waits and spec.mask and not into[MASK][lane].any():
            into[MASK][lane, np.cumsum(spec.action.choices) - 1] = True

    def _present(self, index: int) -> set[Hashable]:
        present = set(self.envs[index].agents)
        for agent in present.difference(*(group.agents for group in self.groups.by_name.values())):
            raise EnvError(f"{agent} is in env.agents, but not in possible_agents")
        return present

    def _state(self, index: int) -> object:
        leaves = next(iter(self.groups.by_name.values())).spec.observation.leaves
        return self.envs[index].state() if leaves[-1].name == STATE else None

    def _lanes(self, index: int) -> Iterator[tuple[str, Any, int]]:
        """For each agent of one env: its group's name, the agent, and its lane in that group."""
        for name, agents in self.groups.agents(self._swapped[index]).items():
            for place, agent in enumerate(agents):
                yield name, agent, index * len(agents) + place


class PettingZooAdapter(OpenEnv):
    pool_type, is_multi_agent = PettingZooPool, True

    def adapted(self) -> Self:
        if hasattr(self.instance, "agent_iter"):
            advice = "Use its parallel_env, or turn_based_aec_to_parallel."
            raise EnvError(f"{self.name} has PettingZoo's turn-based API. {advice}")
        if self.time_limit:
            advice = "Give it its own limit, in env_kwargs."
            raise EnvError(f"max_episode_steps cannot reach inside a PettingZoo env. {advice}")
        return super().adapted()

    @classmethod
    def name_of(cls, instance: object) -> str:
        declared = getattr(getattr(instance, "unwrapped", instance), "metadata", {}).get("name")
        return str(declared or super().name_of(instance))

    def read_groups(self) -> AgentGroups:
        agents, infos = list(self.instance.possible_agents), first_info(self.instance)
        if not agents or len(set(map(str, agents))) < len(agents):
            raise EnvError(f"{self.name}.possible_agents must name each agent that can ever appear, once.")
        # An agent that joins later is taken to be like those that are there at the start.
        specs = {a: self._read_spec(a, [infos[a]] if a in infos else list(infos.values())) for a in agents}
        if self.settings.central_critic:
            state = self._state_leaf()
            specs = {a: replace(x, observation=Layout((*x.observation.leaves, state))) for a, x in specs.items()}
        return group_agents(specs, self.settings, self.name)

    def inspected_pool(self, add_finding: AddFinding) -> tuple[Pool, Timer]:
        pool = PettingZooPool([self.instance], self.groups)
        return pool, lambda: time.perf_counter() - pool.overhead_seconds

    def _read_spec(self, agent: Hashable, infos: list[object]) -> AgentSpec:
        settings = self.settings
        if self.observation_keys_of:
            settings = replace(settings, observation_keys=self.observation_keys_of(str(agent)))
        try:
            spaces = self.instance.observation_space(agent), self.instance.action_space(agent)
        except Exception as error:
            raise EnvError(f"{self.name} gives no spaces for {agent}: {describe_exception(error)}") from error
        has_mask = any(isinstance(info, Mapping) and MASK_KEY in info for info in infos)
        return AgentSpec.of(*spaces, settings, lambda: "info" if has_mask else None)

    def _state_leaf(self) -> Leaf:
        try:
            state = np.asarray(self.instance.state())
            if state.dtype.kind not in "fiub" or not state.size:
                raise TypeError(f"it gave {state!r:.60}")
        except Exception as error:
            cause = describe_exception(error)
            raise SettingError(
                f"central_critic needs {self.name}.state() to give an array of numbers: {cause}"
            ) from error
        return Leaf(STATE, (), False, state.shape, state.dtype.name, (), ())
