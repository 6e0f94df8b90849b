"""The adapter for Gymnasium's vector envs, in any autoreset mode, and for EnvPool."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, Self

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from upswing.core.errors import EnvError, SettingError
from upswing.core.spaces import MASK, MASK_KEY, Arrays, Role
from upswing.core.types import Table
from upswing.envs import contract
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.attributes import set_attributes
from upswing.envs.contract import Fault, Flags, GroupArrays, Pool, Reflex, Seeds, Step, Transition
from upswing.envs.groups import ALL
from upswing.envs.host.independence import Verdict, compare_batched_copies
from upswing.envs.host.split_pool import SplitPool
from upswing.envs.info import InfoHistory, InfoTotals
from upswing.envs.spec import MASK_METHOD, NO_LEGAL_ACTION, AgentSpec, MaskSource, first_info
from upswing.envs.wrappers import rescaling_wrappers

_ENVPOOL_BOOKKEEPING = ("env_id", "elapsed_step")


def is_vector_env(env: object) -> bool:
    """Stable-Baselines3's vector envs, which have `step_async`, are recognised only to be refused."""
    return isinstance(env, gymnasium.vector.VectorEnv) or _is_envpool(env) or hasattr(env, "step_async")


def _is_envpool(env: object) -> bool:
    return all(hasattr(env, name) for name in ("send", "recv", "config"))


def _holds_separate_envs(env: object) -> bool:
    return isinstance(getattr(env, "unwrapped", None), SyncVectorEnv | AsyncVectorEnv)


class VectorAdapter(OpenEnv):
    is_one_copy = False

    def adapted(self) -> Self:
        if not (isinstance(self.instance, gymnasium.vector.VectorEnv) or _is_envpool(self.instance)):
            raise EnvError(f"{self.name} is not a Gymnasium vector env. Pass the class or factory of one env instead.")
        if self.settings.max_episode_steps:
            raise SettingError("max_episode_steps cannot reach inside a vector env. Give its envs a TimeLimit instead.")
        return self

    @property
    def fixed_num_envs(self) -> int:
        env = self.instance
        if _is_envpool(env) and env.config["batch_size"] not in (0, env.config["num_envs"]):
            raise EnvError("An asynchronous EnvPool pool is not supported. Make it with batch_size equal to num_envs.")
        return env.config["num_envs"] if _is_envpool(env) else env.num_envs

    @property
    def takes_seeds(self) -> bool:
        return not _is_envpool(self.instance)

    def space(self, role: Role, prefix: str = "single_") -> gymnasium.Space:
        return super().space(role, "" if _is_envpool(self.instance) else prefix)

    def find_mask_source(self) -> MaskSource | None:
        if MASK_KEY in first_info(self.instance):
            return "info"
        try:
            return "method" if all(self.instance.unwrapped.call("has_wrapper_attr", MASK_METHOD)) else None
        except AttributeError:  # Only Gymnasium's own two vector envs reach into their envs.
            return None

    def pool(self) -> Pool:
        return VectorPool(self.instance, self.spec, self.fixed_num_envs)

    def compare_copies(self, pool: SplitPool, steps: int) -> Verdict | None:
        # Other vector envs are one simulator, and running statistics mix the copies on purpose.
        applies = _holds_separate_envs(self.instance) and not rescaling_wrappers(self.instance)
        return compare_batched_copies(pool, steps) if applies else None

    def renderable(self, mode: str) -> gymnasium.Env:
        raise EnvError("play takes one env, not a vector env.")


class VectorPool:
    """A `Pool` around a vector env, which gives the same transitions in every autoreset mode."""

    def __init__(self, env: Any, spec: AgentSpec, num_envs: int) -> None:
        self.env, self.spec, self.num_envs, self.mode = env, spec, num_envs, AutoresetMode.NEXT_STEP
        if not _is_envpool(env):
            # The attribute is asked first, because older versions share one metadata dict between instances.
            declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
            self.mode = AutoresetMode(declared or self.mode)
        self._resetting = np.zeros(num_envs, bool)
        self._info, self._histories = InfoTotals(), [InfoHistory() for _ in range(num_envs)]
        self._ignored_info = _ENVPOOL_BOOKKEEPING if _is_envpool(env) else ()
        self._maybe_reused: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._probed = False

    def reset(self, seeds: Seeds, active: Flags | None = None) -> GroupArrays:
        self._maybe_reused, self._resetting = [], np.zeros(self.num_envs, bool)
        # Given one seed, Gymnasium's two vector envs count up from it. Other vector envs take nothing but one seed.
        seed = seeds if _holds_separate_envs(self.env) else seeds[0]
        observation = self._reset() if _is_envpool(self.env) else self._reset(seed=seed)
        self._check(None, observation)
        return {ALL: observation}

    def step(self, actions: GroupArrays, active: Flags | None = None, reflex: Reflex | None = None) -> Step:
        layout = self.spec.observation
        try:
            result = self.env.step(self.spec.action.join(actions[ALL]))
            raw, reward, *flags, info = contract.unpack_step(result)
            observation, final = layout.split(raw, self.num_envs), layout.split(raw, self.num_envs)
            valid = ~self._resetting
            reward = np.where(valid, np.asarray(reward, float).reshape(self.num_envs), 0)
            terminated, truncated = (valid & np.asarray(flag, bool).reshape(self.num_envs) for flag in flags)
            done = terminated | truncated
            if self.spec.mask:
                is_last = done & (self.mode != AutoresetMode.SAME_STEP)
                observation[MASK] = self._masks(raw, info, is_last)
                final[MASK] = observation[MASK].copy()
            if self.mode == AutoresetMode.SAME_STEP:
                self._read_final(info, done, observation, final)
                if self._maybe_reused and not self._probed and isinstance(self.env.unwrapped, AsyncVectorEnv):
                    self._probe_for_reuse()
        except Exception as error:
            raise Fault.of(error, "step") from error
        if self.mode == AutoresetMode.SAME_STEP:
            fields = [*self._numeric_fields(info, ~done), *self._numeric_fields(info.get("final_info", {}), done)]
        else:
            fields = list(self._numeric_fields(info, valid))
        by_lane: list[dict[str, float]] = [] if active is None else [{} for _ in range(self.num_envs)]
        for key, values, present in fields:
            if active is None:
                self._count_info(key, values, present, done)
            else:
                for lane in np.flatnonzero(present & np.isfinite(values)).tolist():
                    by_lane[lane][str(key)] = float(values[lane])
        for lane in np.flatnonzero(done).tolist():
            self._histories[lane].episode += 1
        if self.mode == AutoresetMode.NEXT_STEP:
            self._resetting = done
        elif self.mode == AutoresetMode.DISABLED and done.any():
            for name, fresh in self._reset(~done, options={"reset_mask": done.copy()}).items():
                observation[name][done] = fresh[done]
        self._check(reward, final, observation)
        signals = self._signals(fields, valid)
        transition = Transition(observation, final, reward, terminated, truncated, valid, signals)
        return Step({ALL: transition}, done, by_lane, int(np.count_nonzero(valid)))

    def take_info(self) -> list[InfoTotals]:
        info, self._info = self._info, InfoTotals()
        return [info]

    def save(self) -> None:
        return None

    def restore(self, states: list[str]) -> None:
        raise Fault("a vector env cannot take the state that this run saved. Resume with the env that it began with.")

    def set_attributes(self, values: Table) -> None:
        set_attributes(self.env, values)

    def close(self) -> None:
        """The env belongs to whoever made it."""

    def _check(self, reward: np.ndarray | None, *observations: Arrays) -> None:
        if fault := contract.find_fault(self.spec.observation, reward, *observations):
            raise Fault(fault[1], fault[0][0])

    def _reset(self, kept: Flags | None = None, **arguments: object) -> Arrays:
        try:
            raw, info = contract.unpack_reset(self.env.reset(**arguments))
            observation = self.spec.observation.split(raw, self.num_envs)
            if self.spec.mask:
                observation[MASK] = self._masks(raw, info, np.zeros(self.num_envs, bool) if kept is None else kept)
            return observation
        except Exception as error:
            raise Fault.of(error, "reset") from error

    def _masks(self, raw: object, info: Table, exempt: Flags) -> Flags:
        """Every lane's mask. An `exempt` lane will not act on it, and may give none."""
        layout, source = self.spec.action, self.spec.mask
        given = info.get(f"_{MASK_KEY}", True) if source == "info" else True
        if source == "method":
            masks = np.stack([layout.read_mask(mask) for mask in self.env.unwrapped.call(MASK_METHOD)])
        else:
            masks = self.spec.find_mask(None, raw, info, bool(exempt.all()))
        if isinstance(masks, np.ndarray) and masks.dtype.kind == "O":
            masks = np.stack([np.zeros(layout.options, bool) if x is None else layout.read_mask(x) for x in masks])
        masks = np.zeros(layout.options, bool) if masks is None else layout.read_mask(masks, self.num_envs)
        masks = np.broadcast_to(masks, (self.num_envs, layout.options))
        usable = layout.allows_any(masks) & given
        if not (usable | exempt).all():
            raise EnvError(f"in copy {np.argmin(usable | exempt)}, {NO_LEGAL_ACTION}")
        return masks | ~usable[:, None]

    def _read_final(self, info: Table, done: Flags, observation: Arrays, into: Arrays) -> None:
        """Read the final observations of same-step mode, which resets before anything has copied them.

        An array that the env reuses has lost its values. It equals the next episode's first observation, and changes
        again at the next step.
        """
        for name, array, was in self._maybe_reused:
            if not np.array_equal(array, was):
                raise _lost_final(f"'{name}'")
        layout, self._maybe_reused = self.spec.observation, []
        for lane in np.flatnonzero(done).tolist():
            layout.write(info["final_obs"][lane], into, lane)
            if self.spec.mask:
                into[MASK][lane] = self._final_mask(info, lane)
            for leaf in layout.leaves:
                if np.array_equal(into[leaf.name][lane], observation[leaf.name][lane]):
                    array = leaf.pick(info["final_obs"][lane])
                    self._maybe_reused.append((leaf.name, array, array.copy()))

    def _probe_for_reuse(self) -> None:
        """Step one env in this process. What comes from another is always a copy, which hides a reused array."""
        self._probed = True
        last, was = [], []
        # It may exist only once, or refuse the action. A suspicion alone is no ground to refuse it.
        with contextlib.suppress(Exception), contextlib.closing(self.env.unwrapped.env_fns[0]()) as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            last = jax.tree.leaves(env.step(env.action_space.sample())[0])
            was = copy.deepcopy(last)
            env.reset(seed=1)
        if not all(map(np.array_equal, last, was)):
            raise _lost_final("the observation")

    def _final_mask(self, info: Table, lane: int) -> Flags | bool:
        """The mask of a final observation. A method cannot be asked after the reset, so it allows every action."""
        if self.spec.mask == "key":
            return self.spec.action.read_mask(info["final_obs"][lane][MASK_KEY])
        final = info.get("final_info", {})
        if self.spec.mask == "info" and MASK_KEY in final and final[f"_{MASK_KEY}"][lane]:
            return self.spec.action.read_mask(final[MASK_KEY][lane])
        return True

    def _numeric_fields(self, info: Table, rows: Flags) -> Iterator[tuple[str, np.ndarray, Flags]]:
        """Each field's name, its values, and the lanes among `rows` that gave it."""
        for key, values in info.items():
            is_numeric = isinstance(values, np.ndarray) and values.shape == rows.shape and values.dtype.kind in "fiub"
            if is_numeric and not str(key).startswith("_") and key not in self._ignored_info:
                yield key, values, rows & info.get(f"_{key}", True)

    def _signals(self, fields: list[tuple[str, np.ndarray, Flags]], valid: Flags) -> np.ndarray | None:
        signals = self.spec.blank_signals(self.num_envs)
        if self.spec.costs and signals is not None:
            for lane in np.flatnonzero(valid).tolist():
                try:
                    signals[lane] = self.spec.costs.read({key: x[lane] for key, x, present in fields if present[lane]})
                except EnvError as error:
                    raise Fault.of(error, "step", lane) from error
        return signals

    def _count_info(self, key: str, values: np.ndarray, present: Flags, done: Flags) -> None:
        self._info.add_batch(key, values, present, done)
        if key not in self._info.recurring and present.any() and self._histories[present.argmax()].recurs(key):
            self._info.recurring.add(key)


def _lost_final(name: str) -> EnvError:
    return EnvError(
        f"{name} is one array, changed in place, so same-step autoreset loses each episode's final observation. "
        "Return a copy, or use another autoreset mode."
    )
