"""PettingZoo parallel envs whose every value is known."""

import numpy as np
from gymnasium.spaces import Box, Discrete


class Relay:
    """`runner_0` terminates at step 2, `coach` joins at step 3, and it and `runner_1` are truncated at step 5.

    An agent observes the time. The runners earn 1 and 2 a step, and the coach 10.
    """

    possible_agents = ["runner_0", "runner_1", "coach"]
    pay = {"runner_0": 1.0, "runner_1": 2.0, "coach": 10.0}

    def observation_space(self, agent):
        return Box(0, 5, (2 if agent == "coach" else 1,))

    def action_space(self, agent):
        return Discrete(2) if agent == "coach" else Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["runner_0", "runner_1"]
        return self.observe(self.agents), {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        self.time += 1
        seen = self.agents + ["coach"] * (self.time == 3)
        terminated = {agent: agent == "runner_0" and self.time == 2 for agent in seen}
        truncated = dict.fromkeys(seen, self.time == 5)
        self.agents = [agent for agent in seen if not (terminated[agent] or truncated[agent])]
        return self.observe(seen), {agent: self.pay[agent] for agent in actions}, terminated, truncated, {}

    def observe(self, agents):
        return {agent: np.full(self.observation_space(agent).shape, self.time, np.float32) for agent in agents}

    def state(self):
        return np.float32([self.time, len(self.agents)])

    def upswing_get_state(self):
        return self.time, self.agents

    def upswing_set_state(self, state):
        self.time, self.agents = state


class Auction:
    """One step, in which the higher bid wins 1 from the other. The mask forbids the highest of four."""

    possible_agents = ["north", "south"]

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.each(np.zeros(1, np.float32)), self.each({"action_mask": np.int8([1, 1, 1, 0])})

    def step(self, actions):
        assert max(actions.values()) < 3
        self.agents, lead = [], float(np.sign(actions["north"] - actions["south"]))
        return self.each(np.zeros(1, np.float32)), {"north": lead, "south": -lead}, self.each(True), {}, {}

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def upswing_get_state(self):
        return self.agents

    def upswing_set_state(self, state):
        self.agents = state
