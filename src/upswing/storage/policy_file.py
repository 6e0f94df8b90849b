"""The policy file: everything from a raw observation to a legal action, with a sample that is checked on load."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from upswing.core import references
from upswing.core.errors import StorageError
from upswing.core.spaces import Arrays, Layout
from upswing.networks.layers import Builder
from upswing.networks.policy import Policy
from upswing.settings.run import NetworkSettings
from upswing.storage.run_folder import POLICY, refuse_collection
from upswing.storage.tensors import fill_arrays, name_arrays, read_tensors, write_tensors

FORMAT_VERSION = 1
_SAMPLE_ROWS = 4


def save_policy(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Write `policy` to one file that `load_policy` opens with no env."""
    write_policy(Path(path), policy, {})


def write_policy(path: Path, policy: Policy, origin: dict[str, Any]) -> None:
    observation = sample_observations(policy, _SAMPLE_ROWS)
    outputs, action = _respond(policy, observation, None)
    header = {
        "observation": policy.encoder.layout.to_json(),
        "action": policy.action_layout.to_json(),
        "architecture": policy.architecture,
        "origin": origin,
    }
    sample = {"observation": observation, "outputs": outputs, "action": action}
    write_tensors(path, "policy", FORMAT_VERSION, header, name_arrays(policy, "policy") | name_arrays(sample, "sample"))


def read_origin(path: Path) -> dict[str, Any]:
    return read_tensors(path, "policy", FORMAT_VERSION)[0]["origin"]


def rename_network(path: Path, name: str) -> None:
    """For a policy that was trained beside a copy of the user's network file."""
    header, tensors = read_tensors(path, "policy", FORMAT_VERSION)
    header["architecture"]["network"] = name
    write_tensors(path, "policy", FORMAT_VERSION, header, tensors)


def policy_path(path: str | os.PathLike[str]) -> Path:
    """The file that a run folder or a file's path stands for."""
    path = Path(path).expanduser()
    if not path.exists():
        raise StorageError(f"There is no run folder or policy file at {path}.")
    if path.is_dir() and not (path / POLICY).exists():
        refuse_collection(path)
        raise StorageError(f"{path} holds no {POLICY}. If it is an unfinished run, finish it with `upswing resume`.")
    return path / POLICY if path.is_dir() else path


def load_policy(path: str | os.PathLike[str], *, network: Any = None, allow_code: bool = False) -> Policy:
    """Open a policy file, or a run folder's final policy.

    A policy with your own network needs that code again. Pass it as `network`, or pass `allow_code=True` to import
    what the file names. Otherwise nothing that a file names is ever run.
    """
    path = policy_path(path)
    header, tensors = read_tensors(path, "policy", FORMAT_VERSION)
    try:
        settings = NetworkSettings(**header["architecture"])
        if settings.network is not None and network is None:
            _check_permission(path, str(settings.network), allow_code)
        elif settings.network is not None:
            settings = dataclasses.replace(settings, network=network)
        layouts = (Layout.from_json(header[role]) for role in ("observation", "action"))
        policy = fill_arrays(Policy.create(next(layouts), next(layouts), Builder(settings, None)), tensors, "policy")
        observation = fill_arrays(policy.encoder.layout.zeros(_SAMPLE_ROWS), tensors, "sample.observation")
        outputs, action = _respond(policy, observation, tensors["sample.outputs"])
        expected = tensors["sample.outputs"], fill_arrays(action, tensors, "sample.action")
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{path} does not fit the network that it describes: {error}.") from error
    for found, wanted in zip(jax.tree.leaves((outputs, action)), jax.tree.leaves(expected), strict=True):
        if not np.allclose(found, wanted, rtol=0, atol=1e-3 * np.abs(wanted).max() + 1e-6):
            raise StorageError(
                f"The policy in {path} does not give the sample output that was saved with it. "
                "If it has a network of your own, that code has changed since."
            )
    return jax.device_put(policy)


def sample_observations(policy: Policy, rows: int) -> Arrays:
    """A fixed batch that is spread like the observations that the policy was trained on."""
    rng, moments = np.random.default_rng(0), jax.device_get(policy.encoder.moments)
    boxes = moments.mean + np.sqrt(moments.variance) * rng.normal(size=(rows, moments.mean.size))
    sample = {}
    for leaf in policy.encoder.layout.leaves:
        if leaf.discrete:
            values = np.array(leaf.low) + rng.integers(leaf.choices, size=(rows, leaf.size))
        else:
            values, boxes = boxes[:, : leaf.size], boxes[:, leaf.size :]
            values = values.clip(0, 255) if leaf.dtype == "uint8" else values
        sample[leaf.name] = values.reshape(rows, *leaf.shape).astype(leaf.working_dtype)
    return sample


def _check_permission(path: Path, name: str, allow_code: bool) -> None:
    if references.is_placeholder(name):
        raise StorageError(f"{path} needs the network {references.short_name(name)}. In Python, pass it as network=.")
    if not allow_code:
        raise StorageError(
            f"{path} needs the network {name}, and importing it would run that code. "
            "If you trust it, pass --allow-code (allow_code=True in Python), or pass the network itself as network=."
        )


@jax.jit
def _respond(policy: Policy, observation: Arrays, stored_outputs: Any) -> tuple[Any, Arrays]:
    """The network's outputs, and the action. That comes from the stored outputs, so no near tie can flip it."""
    with jax.default_matmul_precision("highest"):
        outputs = policy.outputs(policy.encoder(observation))
    return outputs, policy.to_env(
        policy.distribution_from(outputs if stored_outputs is None else stored_outputs).mode()
    )
