"""Making players from policies. A policy's step runs as a NumPy program where it can, and otherwise XLA compiles it."""

import functools
from collections.abc import Callable, Hashable

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from upswing.collect.acting import KEY, NOISE, SAMPLE, HostPolicy, Player, PolicyPlayer, RandomPlayer, ZeroPlayer
from upswing.collect.controlling import ControllerPlayer
from upswing.collect.translation import Translation, translate
from upswing.core.clock import Clock
from upswing.core.controllers import Controller, controller_inputs
from upswing.core.errors import SettingError
from upswing.core.programs import Program, as_key
from upswing.core.references import RANDOM
from upswing.core.rollout import Rollout
from upswing.core.spaces import MEMORY, Arrays
from upswing.envs.groups import OPPONENT, AgentGroups
from upswing.maths.distributions import Joint
from upswing.maths.kernels import standard_operations
from upswing.networks.policy import Policy
from upswing.networks.team import Team

Playable = Policy | Team | Controller
"""What can be evaluated."""


def _step(structure: PyTreeDef, leaves: list[Array], inputs: Arrays) -> Arrays:
    """`HostPolicy.step`. It takes the policy as a plain list, because flattening it would take longer than the call."""
    policy = jax.tree.unflatten(structure, leaves)
    view = {name: array for name, array in inputs.items() if name not in (KEY, *NOISE)}
    if noise := tuple(inputs[name] for name in NOISE if name in inputs):
        distribution, memory = policy.respond(view)
        action = distribution.sample(noise)
        outputs = policy.to_env(action, view) | dict(zip(SAMPLE, action, strict=False))
    else:
        outputs, memory = policy.decide(view, as_key(inputs[KEY]) if KEY in inputs else None)
    return outputs if memory is None else outputs | {MEMORY: memory}


_compiled_step = jax.jit(_step, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _draw_noise(shape: tuple[int, int], policy: Policy, key: Array, correlation: Array | None) -> tuple[Array, ...]:
    # The same split as in the compiled collector, so that both draw the same actions.
    return policy.noise(jax.random.split(as_key(key), 3)[0], shape, correlation=correlation)


@functools.partial(jax.jit, static_argnums=0)
def _distributions(shape: tuple[int, int], policy: Policy, view: Arrays) -> Joint:
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), policy.distribution(view))


class PlayerFactory:
    """Makes the players of an env's groups, and keeps their programs from one player to the next."""

    def __init__(self, groups: AgentGroups, clock: Clock) -> None:
        self._groups, self._clock = groups, clock
        self._program = functools.cache(lambda use, jitted, *static: Program(jitted, clock, *static))
        self._translations: dict[Hashable, Translation | None] = {}
        self._controllers: dict[tuple[str, Controller], ControllerPlayer] = {}

    def can_act_apart(self, playable: Playable, name: str, with_noise: bool) -> bool:
        """Whether a group's player needs no JAX, no controller and no other lane, so that a worker can hold it."""
        if isinstance(playable, Controller) or self._groups.two_sided:
            return False
        policy = self._policy_of(playable, name)
        return not policy.correction and self._translation(name, policy, with_noise) is not None

    def on_host(self, name: str, policy: Policy, with_noise: bool = False, with_key: bool = False) -> HostPolicy:
        leaves, structure = jax.tree.flatten(policy)
        translation = None if with_key else self._translation(name, policy, with_noise)
        step = translation.bind(leaves) if translation else self._compiled(name, structure, leaves)
        origins = {leaf: np.asarray(origin) for leaf, origin in policy.encoder.origins.items()}
        # A NumPy program makes its inputs float32 itself, which is all that an origin of 0 does.
        origins = {leaf: origin for leaf, origin in origins.items() if origin.any() or not translation}
        return HostPolicy(step, origins, policy.history, policy.action_layout, with_key)

    def noise(
        self, name: str, policy: Policy, shape: tuple[int, int], key: np.ndarray, correlation: float | None
    ) -> Arrays:
        """The noise of a group's rollout of `shape`, which is (steps, lanes)."""
        parts = self._program(name, _draw_noise, shape)(policy, key, correlation)
        return dict(zip(NOISE, map(np.asarray, parts), strict=False))

    def rollout(self, name: str, policy: Policy, record: PyTree) -> Rollout:
        """A group's rollout, from what its `RolloutRecorder` kept."""
        view, action, final, reward, terminated, truncated, valid, signals = record
        # A dropped episode ends in a row that is not valid. Its earlier rows become padding too.
        done = terminated | truncated
        for time, lane in np.argwhere(done & ~valid):
            ends = np.flatnonzero(done[:time, lane])
            valid[ends[-1] + 1 if len(ends) else 0 : time, lane] = False
        distribution = self._program(name, _distributions, valid.shape)(policy, policy.encoder.centred(view))
        rollout = Rollout(view, action, distribution, reward.astype(np.float32), terminated, truncated, final, valid)
        return rollout._replace(signals=signals)

    def controller_in(self, name: str, policy: Policy) -> ControllerPlayer | None:
        """The controller that a policy corrects. It is the same from call to call, since episodes outlast rollouts."""
        return self._controller(name, policy.correction.controller) if policy.correction else None

    def opponents(self, policy: Policy | None) -> dict[str, PolicyPlayer | RandomPlayer]:
        """The player of a game's other side, if it has one. It samples, or fixed policies would replay one game."""
        if not self._groups.two_sided:
            return {}
        actions = self._groups.by_name[OPPONENT].spec.action
        return {OPPONENT: self._player(OPPONENT, policy, True) if policy else RandomPlayer(actions)}

    def players(self, policy: Playable, sample: bool, opponent: Policy | None) -> dict[str, Player]:
        """A player for every group. With no `opponent`, the other side of a game acts at random."""
        own: dict[str, Player] = {}
        for name, group in self._groups.learners.items():
            if isinstance(policy, Controller):
                plain = RandomPlayer if policy.name == RANDOM else ZeroPlayer
                own[name] = plain(group.spec.action) if policy.is_built_in else self._controller(name, policy)
            else:
                own[name] = self._player(name, self._policy_of(policy, name), sample)
        return {**own, **self.opponents(opponent)}

    def _policy_of(self, policy: Policy | Team, name: str) -> Policy:
        return policy[self._groups.by_name[name].agents[0]] if isinstance(policy, Team) else policy

    def _player(self, name: str, policy: Policy, sample: bool) -> PolicyPlayer:
        return PolicyPlayer(self.on_host(name, policy, with_key=sample), self.controller_in(name, policy))

    def _controller(self, name: str, controller: Controller) -> ControllerPlayer:
        if self._groups.multi_agent:
            raise SettingError(f"The controller {controller.name} needs an env with one agent, and this has several.")
        new = ControllerPlayer(controller, self._groups.by_name[name].spec)
        return self._controllers.setdefault((name, controller), new)

    def _compiled(self, name: str, structure: PyTreeDef, leaves: list[Array]) -> Callable[[Arrays], Arrays]:
        leaves = jax.device_put(leaves)

        @functools.cache
        def program(*shapes: tuple[int, ...]) -> Program:
            return self._program((name, shapes), _compiled_step, structure)

        return lambda inputs: jax.device_get(program(*(x.shape for x in inputs.values()))(leaves, inputs))

    def _translation(self, name: str, policy: Policy, with_noise: bool) -> Translation | None:
        leaves, structure = jax.tree.flatten(policy)
        if (key := (name, structure, tuple(map(np.shape, leaves)), with_noise)) not in self._translations:
            with self._clock.measure("compiling"), standard_operations():
                row = self._groups.by_name[name].spec.blank(1)
                row |= controller_inputs(policy.action_layout).zeros(1) if policy.correction else {}
                row = policy.encoder.centred(policy.history.begin(row))
                if with_noise:
                    noise = jax.eval_shape(lambda key: policy.noise(as_key(key), (1,)), np.zeros(2, np.uint32))
                    row |= dict(zip(NOISE, noise, strict=False))
                self._translations[key] = translate(functools.partial(_step, structure), leaves, row)
        return self._translations[key]
