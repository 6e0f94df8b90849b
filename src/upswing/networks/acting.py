"""A policy in a user's hands: raw observations are checked on the way in, and actions get the env's own types."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from upswing.core.errors import UpswingError
from upswing.core.programs import as_key
from upswing.core.spaces import MASK, MASK_KEY, Arrays, Layout, ShapeError

if TYPE_CHECKING:
    from upswing.networks.policy import Policy


class StatefulPolicy:
    """A policy with the past of one episode, or of a batch of episodes side by side."""

    def __init__(self, policy: "Policy") -> None:
        self._policy, self._restarts = policy, np.zeros(0, bool)
        self._past: tuple[Arrays, Any] | None = None

    def reset(self, done: Any = None) -> None:
        """Forget the past: call it when an episode ends. For a batch, `done` is true for each row that starts anew."""
        if done is None:
            self._past = None
        elif self._past is not None:
            if np.size(done) != len(self._restarts):
                raise UpswingError(f"done has {np.size(done)} entries, but the batch has {len(self._restarts)} rows.")
            self._restarts = self._restarts | np.ravel(done).astype(bool)

    def act(self, observation: Any, mask: Any = None, sample: bool = False, *, seed: int | None = None) -> Any:
        """As `Policy.act`. Call it once for each step, in order."""
        policy, recall = self._policy, self._policy.history
        arrays, batched = _read(policy.encoder.layout, observation)
        rows = len(next(iter(arrays.values())))
        if self._past is None or not recall:
            view = recall.begin(arrays)
        elif rows != len(self._restarts):
            raise UpswingError(
                f"This batch has {rows} rows and the last had {len(self._restarts)}. Call reset() first."
            )
        else:
            view = recall.restart(recall.follow(self._past[0], arrays, self._past[1]), arrays, self._restarts)
        key = np.random.SeedSequence(seed).generate_state(2) if sample else None
        seen = policy.encoder.centred(view) | _read_mask(policy, observation, mask, rows)
        actions, memory = decide(policy, seen, key)
        self._past, self._restarts = (view, memory), np.zeros(rows, bool)
        actions = policy.in_env_types(actions)
        return policy.action_layout.join(actions) if batched else policy.action_layout.join_row(actions, 0)


def _read(layout: Layout, observation: Any) -> tuple[Arrays, bool]:
    """A checked batch from what a caller gave, and whether the caller gave a batch."""
    first = layout.leaves[0]
    container = () if not first.path else Mapping if isinstance(first.path[0], str) else tuple
    listed = isinstance(observation, list) and all(isinstance(row, container) for row in observation)
    try:
        shape = () if listed else first.pick(observation).shape
        if len(shape) > len(first.shape):
            arrays, batched = layout.split(observation, shape[0]), True
        else:
            rows = observation if listed else [observation]
            arrays, batched = layout.zeros(len(rows)), listed
            for index, row in enumerate(rows):
                layout.write(row, arrays, index)
    except ShapeError as error:
        raise UpswingError(f"The policy cannot read this observation: {error}. It takes: {layout}.") from None
    if fault := layout.find_fault(arrays):
        raise UpswingError(f"The policy cannot read this observation: {fault[1]}.")
    return arrays, batched


def _read_mask(policy: "Policy", observation: Any, mask: Any, rows: int) -> Arrays:
    layout = policy.action_layout
    if mask is None and policy.masked:
        given = observation if isinstance(observation, list) else [observation]
        if not all(isinstance(row, Mapping) and MASK_KEY in row for row in given):
            warnings.warn(
                "This policy was trained with action masks. With no mask= it may choose an illegal action.",
                stacklevel=3,
            )
            return {}
        mask = [layout.read_mask(row[MASK_KEY]) for row in given] if given is observation else observation[MASK_KEY]
    if mask is None:
        return {}
    if not layout.options:
        raise UpswingError("This policy has no discrete actions to mask.")
    try:
        mask = np.broadcast_to(layout.read_mask(mask, rows), (rows, layout.options))
    except ShapeError as error:
        raise UpswingError(f"The policy cannot read this mask: {error}.") from None
    if not layout.allows_any(mask).all():
        raise UpswingError("The mask leaves no legal action.")
    return {MASK: mask}


@jax.jit
def decide(policy: "Policy", view: Arrays, key: Any) -> tuple[Arrays, Any]:
    # An accelerator's default precision would give other actions than a CPU or an ONNX runtime does.
    with jax.default_matmul_precision("highest"):
        return policy.decide(view, None if key is None else as_key(key))
