"""Playing one whole episode in each env of a pool, a step at a time, for scoring or for watching."""

from collections.abc import Iterator, Mapping

import numpy as np

from upswing.collect.acting import NO_KEY, Player, PolicyPlayer
from upswing.collect.step_recorder import StepRecorder
from upswing.core.evaluation import MOST_INFO_FIELDS, Episode
from upswing.core.spaces import Arrays
from upswing.core.traces import Traces
from upswing.envs.contract import Envs, Fault, Flags, GroupArrays, Reflex, Seeds, Step
from upswing.envs.groups import ALL, AgentGroups
from upswing.envs.info import InfoTotals


def padded(seeds: list[int], count: int) -> list[int]:
    """Repeat the last seed for the envs that have no episode to play."""
    return seeds + seeds[-1:] * (count - len(seeds))


class EpisodeRunner:
    """Plays an episode in each env of a pool that has a seed, side by side, with a player for each group."""

    def __init__(
        self, groups: AgentGroups, pool: Envs, players: Mapping[str, Player], seeds: Seeds, traces: Traces | None = None
    ) -> None:
        self._groups, self._pool, self._players, envs = groups, pool, players, pool.num_envs
        self._seeds = {index: seed for index, seed in enumerate(seeds) if seed is not None}
        self._first_seed = next(iter(self._seeds.values()))
        self._set_active(np.array([index in self._seeds for index in range(envs)]))
        self.observations = pool.reset([self._seeds.get(index, self._first_seed) for index in range(envs)], self.active)
        """What the players act on next."""
        for name, player in players.items():
            player.begin(self.observations[name], self.active)
        self.dropped = np.zeros(envs, bool)
        """The envs whose episodes were lost to a restart."""
        self._begun, self._waiting = 0, list[tuple[list[float], list[dict[str, float]]]]()
        """The steps that have been begun, and the rewards and info of those that are not yet counted."""
        self._lengths, self._terminated = [0] * envs, np.zeros(envs, bool)
        self._info, self._traces = {index: InfoTotals() for index in self._seeds}, traces
        self._recorder = None if traces is None else StepRecorder(groups.by_name[ALL].spec, traces.most_elements)
        self._returns = {name: np.zeros(envs * len(x.agents)) for name, x in self._groups.learners.items()}
        self._costs = None if groups.multi_agent else groups.by_name[ALL].spec.costs
        self._spent, self._previous = np.zeros((envs, len(self._costs.quantities) if self._costs else 0)), Arrays()
        self._acted = {name: np.zeros(returns.size, bool) for name, returns in self._returns.items()}

    def play(self, cap: int) -> None:
        """Play until every episode has ended or has `cap` steps."""
        for _ in self.steps(cap, self._reflex(cap)):
            pass

    def steps(self, cap: int, reflex: Reflex | None = None) -> Iterator[tuple[GroupArrays, Step]]:
        """As `play`. Yields the actions of each step that `reflex` does not answer, and what they led to."""
        while self._begun < cap:
            actions = {
                name: player.act((self._first_seed, self._begun * len(self._players) + index))
                for index, (name, player) in enumerate(self._players.items())
            }
            self._begun += 1
            if self._recorder:
                self._recorder.before(self.observations[ALL], actions[ALL])
            change = self._action_change(actions[ALL]) if self._costs else None
            try:
                step = self._pool.step(actions, self.active, reflex)
            except Fault as fault:
                fault.step = self._begun
                raise
            if self._recorder:
                self._recorder.after(step)
            if self._costs:
                own = step.groups[ALL]
                self._spent += self.active[:, None] * self._costs.of_steps(own.signals, own.terminated, change)
            self._count(step)
            for name, player in self._players.items():
                player.observe(step.groups[name], self.active)
            yield actions, step
            if not self._indices:
                return

    def episodes(self) -> list[Episode]:
        """Each seed's episode so far."""
        episodes = []
        for index, seed in self._seeds.items():
            agents, earned = self._groups.agents(self._groups.swaps_sides(seed)), dict[str, float]()
            for name, returns in self._returns.items():
                own = (x.reshape(len(self.active), -1)[index] for x in (returns, self._acted[name]))
                rows = zip(agents[name], *own, strict=True)
                earned |= {str(agent): float(total) for agent, total, acted in rows if acted}
            mean, length = sum(earned.values()) / max(len(earned), 1), self._lengths[index]
            capped, terminated = bool(self.active[index]), bool(self._terminated[index])
            info = {name: (total / count, int(count)) for name, (total, count) in self._info[index].items()}
            place = None
            if self._recorder and self._traces is not None:
                place = self._traces.store(self._recorder.trace(index, length, terminated, info))
            earned = earned if self._groups.multi_agent else {}
            costs = tuple(self._spent[index].tolist())
            episodes.append(Episode(mean, length, capped, terminated, earned, info, place, costs))
        return episodes

    def _action_change(self, actions: Arrays) -> np.ndarray | None:
        if not (self._costs and self._costs.reads_actions):
            return None
        # An env may change its action in place.
        previous, self._previous = self._previous or actions, {name: x.copy() for name, x in actions.items()}
        return self._costs.action_change(actions, previous)

    def _reflex(self, cap: int) -> Reflex | None:
        player = self._players.get(ALL)
        if self._recorder or not (isinstance(player, PolicyPlayer) and player.is_memoryless):
            return None

        def reflex(observations: Arrays, rewards: list[float], info: list[dict[str, float]]) -> Arrays | None:
            if self._begun == cap:
                return None
            self._begun += 1
            self._waiting.append((rewards, info))
            player.view = observations
            return player.act(NO_KEY)

        return reflex

    def _count_info(self, info: list[dict[str, float]]) -> None:
        for index in self._indices:
            self._lengths[index] += 1
            totals = self._info[index]
            for name, value in info[index].items():
                if entry := totals.get(name):
                    entry[0] += value
                    entry[1] += 1
                elif len(totals) < MOST_INFO_FIELDS:
                    totals.count(name, value, 1)

    def _count(self, step: Step) -> None:
        self.observations = step.observations
        for rewards, info in self._waiting:
            self._returns[ALL] += rewards
            self._count_info(info)
        self._waiting.clear()
        self._count_info(step.info)
        for name, returns in self._returns.items():
            returns += np.where(self._lanes[name], step.groups[name].reward, 0.0)
            self._acted[name] |= step.groups[name].valid
        if np.count_nonzero(step.done) and (ended := self.active & step.done).any():
            # An episode terminated if none of its last agents was merely truncated.
            cut = [(x.truncated & ~x.terminated).reshape(len(ended), -1).any(axis=1) for x in step.groups.values()]
            self._terminated |= ended & ~np.any(cut, axis=0)
            self.dropped |= ended & step.dropped
            self._set_active(self.active & ~ended)

    def _set_active(self, active: Flags) -> None:
        self.active = active
        """The envs whose episodes are still under way."""
        self._indices: list[int] = active.nonzero()[0].tolist()
        self._lanes = {name: active.repeat(len(x.agents)) for name, x in self._groups.learners.items()}


def play_rounds(
    groups: AgentGroups, players: Mapping[str, Player], rounds: list[Seeds], cap: int, traces: Traces | None, pool: Envs
) -> list[list[Episode | None]]:
    """Play rounds of seeds, which have a place for each env. An env with no seed, or a lost episode, gives None."""
    played: list[list[Episode | None]] = [[None] * pool.num_envs for _ in rounds]
    for seeds, episodes in zip(rounds, played, strict=True):
        if places := [index for index, seed in enumerate(seeds) if seed is not None]:
            runner = EpisodeRunner(groups, pool, players, seeds, traces)
            runner.play(cap)
            for index, episode in zip(places, runner.episodes(), strict=True):
                episodes[index] = None if runner.dropped[index] else episode
    return played
