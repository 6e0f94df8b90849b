"""A Gymnasium vector env in any autoreset mode, or an EnvPool pool."""

import contextlib
import copy
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from upswing.core.errors import EnvError
from upswing.core.spaces import MASK, MASK_KEY, Arrays
from upswing.envs.contract import Fault, Transition, unpack_reset, unpack_step
from upswing.envs.info import InfoHistory, InfoTotals
from upswing.envs.spec import MASK_METHOD, NO_LEGAL_ACTION, AgentSpec, MaskSource, first_info

_ENVPOOL_BOOKKEEPING = ("env_id", "elapsed_step")


def is_envpool(env: Any) -> bool:
    return all(hasattr(env, name) for name in ("send", "recv", "config"))


def lanes_of(env: Any) -> int:
    if not is_envpool(env):
        return env.num_envs
    if env.config["batch_size"] not in (0, env.config["num_envs"]):
        raise EnvError("An asynchronous EnvPool pool is not supported. Make it with batch_size equal to num_envs.")
    return env.config["num_envs"]


def autoreset_mode(env: Any) -> AutoresetMode:
    """The attribute is asked first, because older versions share one metadata dict between instances."""
    if is_envpool(env):
        return AutoresetMode.NEXT_STEP
    declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(declared or AutoresetMode.NEXT_STEP)


def mask_source(env: Any) -> MaskSource | None:
    if MASK_KEY in first_info(env):
        return "info"
    try:
        return "method" if all(env.unwrapped.call("has_wrapper_attr", MASK_METHOD)) else None
    except AttributeError:  # Only Gymnasium's own two vector envs reach into their envs.
        return None


class VectorPool:
    def __init__(self, env: Any, layouts: AgentSpec) -> None:
        self.env, self.layouts = env, layouts
        self.lanes, self.mode = lanes_of(env), autoreset_mode(env)
        self._restarting = np.zeros(self.lanes, bool)
        self._info = InfoTotals()
        self._histories = [InfoHistory() for _ in range(self.lanes)]
        self._probed = False
        self._ignored_info = _ENVPOOL_BOOKKEEPING if is_envpool(env) else ()
        self._suspects: list[tuple[str, np.ndarray, np.ndarray]] = []

    def reset(self, seeds: list[int], active: np.ndarray | None = None) -> Arrays:
        self._suspects = []
        self._restarting = np.zeros(self.lanes, bool)
        if is_envpool(self.env):
            return self._reset()
        # Given one seed these two count up from it, and other vector envs take nothing but one seed.
        return self._reset(seed=seeds if isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv) else seeds[0])

    def step(self, actions: Arrays, active: np.ndarray | None = None) -> Transition:
        layout = self.layouts.observation
        try:
            raw, reward, terminated, truncated, info = unpack_step(self.env.step(self.layouts.action.join(actions)))
            observation, final = layout.split(raw, self.lanes), layout.split(raw, self.lanes)
            valid = ~self._restarting
            reward = np.where(valid, np.asarray(reward, float).reshape(self.lanes), 0)
            terminated, truncated = (valid & np.asarray(x, bool).reshape(self.lanes) for x in (terminated, truncated))
            done = terminated | truncated
            if self.layouts.mask:
                is_last = done & (self.mode != AutoresetMode.SAME_STEP)
                observation[MASK] = self._masks(raw, info, is_last)
                final[MASK] = observation[MASK].copy()
            if self.mode == AutoresetMode.SAME_STEP:
                self._read_final(info, done, observation, final)
                if self._suspects and not self._probed and isinstance(self.env.unwrapped, AsyncVectorEnv):
                    self._probe()
        except Exception as error:
            raise Fault.of(error, "step") from error
        if self.mode == AutoresetMode.SAME_STEP:
            self._count_info(info, ~done, done)
            self._count_info(info.get("final_info", {}), done, done)
        else:
            self._count_info(info, valid, done)
        for lane in np.flatnonzero(done).tolist():
            self._histories[lane].episode += 1
        if self.mode == AutoresetMode.NEXT_STEP:
            self._restarting = done
        elif self.mode == AutoresetMode.DISABLED and done.any():
            for name, fresh in self._reset(~done, options={"reset_mask": done.copy()}).items():
                observation[name][done] = fresh[done]
        return Transition(observation, final, reward, terminated, truncated, valid)

    def take_info(self) -> InfoTotals:
        info, self._info = self._info, InfoTotals()
        return info

    def save(self) -> None:
        return None

    def restore(self, states: list[str]) -> None:
        raise Fault("a vector env cannot take the state that this run saved. Resume with the env that it began with.")

    def close(self) -> None:
        """The env belongs to whoever made it."""

    def _reset(self, kept: np.ndarray | None = None, **arguments: Any) -> Arrays:
        try:
            raw, info = unpack_reset(self.env.reset(**arguments))
            observation = self.layouts.observation.split(raw, self.lanes)
            if self.layouts.mask:
                observation[MASK] = self._masks(raw, info, np.zeros(self.lanes, bool) if kept is None else kept)
            return observation
        except Exception as error:
            raise Fault.of(error, "reset") from error

    def _masks(self, raw: Any, info: dict[Any, Any], spared: np.ndarray) -> np.ndarray:
        """Every lane's mask. A `spared` lane will not act on it, and may give none."""
        layout, source = self.layouts.action, self.layouts.mask
        given: Any = info.get(f"_{MASK_KEY}", True) if source == "info" else True
        if source == "method":
            masks: Any = np.stack([layout.read_mask(mask) for mask in self.env.unwrapped.call(MASK_METHOD)])
        else:
            masks = self.layouts.find_mask(None, raw, info, bool(spared.all()))
        if isinstance(masks, np.ndarray) and masks.dtype.kind == "O":
            masks = np.stack([np.zeros(layout.options, bool) if x is None else layout.read_mask(x) for x in masks])
        masks = np.zeros(layout.options, bool) if masks is None else layout.read_mask(masks, self.lanes)
        masks = np.broadcast_to(masks, (self.lanes, layout.options))
        usable = layout.allows_any(masks) & given
        if not (usable | spared).all():
            raise EnvError(f"in copy {np.argmin(usable | spared)}, {NO_LEGAL_ACTION}")
        return masks | ~usable[:, None]

    def _read_final(self, info: dict[Any, Any], done: np.ndarray, observation: Arrays, into: Arrays) -> None:
        """Same-step mode resets before anything copies the final observation, so a reused array has lost it.

        Such an array equals the next episode's first observation, and changes again at the next step.
        """
        for name, array, was in self._suspects:
            if not np.array_equal(array, was):
                raise _lost_final(f"'{name}'")
        layout, self._suspects = self.layouts.observation, []
        for lane in np.flatnonzero(done).tolist():
            layout.write(info["final_obs"][lane], into, lane)
            if self.layouts.mask:
                into[MASK][lane] = self._final_mask(info, lane)
            for leaf in layout.leaves:
                if np.array_equal(into[leaf.name][lane], observation[leaf.name][lane]):
                    array = leaf.pick(info["final_obs"][lane])
                    self._suspects.append((leaf.name, array, array.copy()))

    def _probe(self) -> None:
        """What comes from another process is always a copy, so only an env in this one can show a reused array."""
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

    def _final_mask(self, info: dict[Any, Any], lane: int) -> Any:
        """A method can no longer be asked once the env has been reset, so there the bootstrap allows every action."""
        if self.layouts.mask == "key":
            return self.layouts.action.read_mask(info["final_obs"][lane][MASK_KEY])
        final = info.get("final_info", {})
        if self.layouts.mask == "info" and MASK_KEY in final and final[f"_{MASK_KEY}"][lane]:
            return self.layouts.action.read_mask(final[MASK_KEY][lane])
        return True

    def _count_info(self, info: dict[Any, Any], rows: np.ndarray, done: np.ndarray) -> None:
        for key, values in info.items():
            is_numeric = isinstance(values, np.ndarray) and values.shape == rows.shape and values.dtype.kind in "fiub"
            if is_numeric and not str(key).startswith("_") and key not in self._ignored_info:
                present = rows & info.get(f"_{key}", True)
                self._info.add_batch(key, values, present, done)
                if key not in self._info.steady and present.any() and self._histories[present.argmax()].recurs(key):
                    self._info.steady.add(key)


def _lost_final(name: str) -> EnvError:
    return EnvError(
        f"{name} is one array, changed in place, so same-step autoreset loses each episode's final observation. "
        "Return a copy, or use another autoreset mode."
    )
