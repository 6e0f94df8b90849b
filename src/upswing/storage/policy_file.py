"""The policy file: everything from a raw observation to a legal action, with a sample that is checked on load."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from upswing.core import references
from upswing.core.controllers import Controller
from upswing.core.errors import StorageError
from upswing.core.programs import LIGHT_OPTIONS
from upswing.core.spaces import MEMORY, Arrays, Layout
from upswing.core.types import PathLike, Table
from upswing.networks.layers import Builder
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.settings.fields import Code
from upswing.settings.run import MEMORIES, NetworkSettings
from upswing.storage.migration import fill_migrated
from upswing.storage.run_folder import POLICY, refuse_collection
from upswing.storage.tensors import Tensors, fill_arrays, name_arrays, read_tensors, write_tensors

FORMAT_VERSION = 2
_SAMPLE_ROWS = 4
_CODE = ("network", "memory", "improve")
"""The settings of a policy that may name the user's code."""


def save_policy(policy: Policy | Team, path: PathLike) -> None:
    """Write `policy` to one file that `load_policy` opens with no env."""
    write_policy(Path(path), policy, {})


def write_policy(path: Path, policy: Policy | Team, origin: Table) -> None:
    if isinstance(policy, Policy):
        header, tensors = _pack(policy, "")
    else:
        packed = {name: _pack(own, f"{index}.") for index, (name, own) in enumerate(policy.policies.items())}
        header = {"groups": [own | {"name": name} for name, (own, _) in packed.items()], "members": policy.members}
        tensors = {key: array for _, own in packed.values() for key, array in own.items()}
    write_tensors(path, "policy", FORMAT_VERSION, header | {"origin": origin}, tensors)


def compile_saving(policy: Policy) -> None:
    """Start compiling, in another thread, what saving a policy like this one will need."""
    thread = ThreadPoolExecutor(1)
    thread.submit(_respond.lower(policy, sample_views(policy, _SAMPLE_ROWS), None).compile)
    thread.shutdown(wait=False)


def _pack(policy: Policy, prefix: str) -> tuple[Table, Tensors]:
    observation = sample_views(policy, _SAMPLE_ROWS)
    outputs, action = _respond(policy, observation, None)
    header = {
        "observation": policy.observation_layout.to_json(),
        "action": policy.action_layout.to_json(),
        "architecture": policy.architecture,
        "masked": policy.masked,
    }
    sample: Table = {"observation": observation, "outputs": outputs, "action": action}
    return header, name_arrays(policy, f"{prefix}policy") | name_arrays(sample, f"{prefix}sample")


def read_origin(path: Path) -> Table:
    return read_tensors(path, "policy", FORMAT_VERSION)[0]["origin"]


def rename_code(path: Path, config: Table) -> None:
    """Give a policy that was trained beside copies of the user's files the references of its run's `config`."""
    header, tensors = read_tensors(path, "policy", FORMAT_VERSION)
    for own in header.get("groups", [header]):
        own["architecture"] |= {name: config[name] for name in _CODE if str(config.get(name)).startswith("/")}
    write_tensors(path, "policy", header["format_version"], header, tensors)


def policy_path(path: PathLike) -> Path:
    """The file that a run folder or a file's path stands for."""
    path = Path(path).expanduser()
    if not path.exists():
        raise StorageError(f"There is no run folder or policy file at {path}.")
    if path.is_dir() and not (path / POLICY).exists():
        refuse_collection(path)
        raise StorageError(f"{path} holds no {POLICY}. If it is an unfinished run, finish it with `upswing resume`.")
    return path / POLICY if path.is_dir() else path


def load_policy(
    path: PathLike,
    *,
    controller: object = None,
    network: Code | None = None,
    memory: Code | None = None,
    allow_code: bool = False,
) -> Any:
    """Open a policy file, or a run folder's delivered policy. It is a `Policy`, or a `Team` if groups had one each.

    A policy that improves a controller, or has your own network or recurrent cell, needs that code again. Pass it as
    `controller`, `network` or `memory`, or pass `allow_code=True` to import what the file names. Otherwise nothing
    that a file names is ever run. An improved policy can be exported without its controller.
    """
    path = policy_path(path)
    header, tensors = read_tensors(path, "policy", FORMAT_VERSION)
    code: Table = {"network": network, "memory": memory}
    if named := header.get("architecture", {}).get("improve"):
        given = Controller(named, allow_code) if controller is None else Controller(references.anchor(controller))
        code["improve"] = given
    elif controller is not None:
        raise StorageError(f"The policy in {path} was not trained with improve, so it takes no controller.")
    if "groups" not in header:
        return _unpack(path, header, tensors, "", code, allow_code)
    groups = enumerate(header | own for own in header["groups"])
    policies = {own["name"]: _unpack(path, own, tensors, f"{index}.", code, allow_code) for index, own in groups}
    return Team(policies, tuple((agent, group) for agent, group in header["members"]))


def _unpack(path: Path, header: Table, tensors: Tensors, prefix: str, code: Table, allow_code: bool) -> Policy:
    try:
        architecture = dict(header["architecture"])
        for name, given in code.items():
            if architecture.get(name) not in (None, *MEMORIES):
                architecture[name] = given or permitted(path, name, str(architecture[name]), allow_code)
        settings = NetworkSettings(**architecture)
        layouts = (Layout.from_json(header[role]) for role in ("observation", "action"))
        blank = Policy.create(next(layouts), next(layouts), Builder(settings, None), header["masked"])
        policy, stored = fill_migrated(blank, header, tensors, f"{prefix}policy"), tensors[f"{prefix}sample.outputs"]
        like = policy.history.begin(policy.encoder.centred(policy.encoder.layout.zeros(_SAMPLE_ROWS)))
        outputs, action = _respond(policy, fill_arrays(like, tensors, f"{prefix}sample.observation"), stored)
        expected = stored, fill_arrays(action, tensors, f"{prefix}sample.action")
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{path} does not fit the network that it describes: {error}.") from error
    for found, wanted in zip(jax.tree.leaves((outputs, action)), jax.tree.leaves(expected), strict=True):
        if not np.allclose(found, wanted, rtol=0, atol=1e-3 * np.abs(wanted).max() + 1e-6):
            raise StorageError(
                f"The policy in {path} does not give the sample output that was saved with it. "
                "If it has a network or a recurrent cell of your own, that code has changed since."
            )
    return jax.device_put(policy)


def sample_views(policy: Policy, rows: int) -> Arrays:
    """A fixed batch of centred views that is spread like what the policy was trained on."""
    rng, encoder = np.random.default_rng(0), jax.device_get(policy.encoder)
    mean, deviation = encoder.moments.mean, np.sqrt(encoder.moments.variance)
    boxes = mean + deviation * rng.normal(size=(rows, mean.size))
    ranges = {image.name: own for image, own in zip(encoder.image_leaves, encoder.ranges, strict=True)}
    sample = policy.history.begin(encoder.centred(encoder.layout.zeros(rows)))
    for leaf in encoder.layout.leaves:
        shape, size = sample[leaf.name].shape, encoder.frames_of(leaf) * leaf.size
        if leaf.discrete:
            values = np.array(leaf.low) + rng.integers(leaf.choices, size=(rows * encoder.frames_of(leaf), leaf.size))
        elif leaf.name in ranges:
            values = rng.uniform(ranges[leaf.name].low.min(), ranges[leaf.name].high.max() + leaf.is_integer, shape)
        else:
            values, boxes = boxes[:, :size], boxes[:, size:]
        if leaf.working_dtype == np.uint8:
            values = values.clip(0, 1 if leaf.dtype == "bool" else 255)
        sample[leaf.name] = values.reshape(shape).astype(sample[leaf.name].dtype)
    if MEMORY in sample:
        sample[MEMORY] = rng.uniform(-1, 1, sample[MEMORY].shape).astype(np.float32)
    return sample


def permitted(path: Path, setting: str, name: str, allow_code: bool) -> str:
    if references.is_placeholder(name):
        short = references.short_name(name)
        raise StorageError(f"{path} needs the {setting} {short}. In Python, pass it to load_policy as {setting}=.")
    if not allow_code:
        raise StorageError(
            f"{path} needs the {setting} {name}, and importing it would run that code. "
            f"If you trust it, pass --allow-code (allow_code=True in Python), "
            f"or pass the code itself to load_policy as {setting}=."
        )
    return name


# It sees only a few rows, so it is not worth optimising at all.
@functools.partial(jax.jit, compiler_options=LIGHT_OPTIONS and LIGHT_OPTIONS | {"xla_backend_optimization_level": 0})
def _respond(policy: Policy, observation: Arrays, stored_outputs: Array | None) -> tuple[Array, Arrays]:
    """The network's outputs, and the action. That comes from the stored outputs, so no near tie can flip it."""
    with jax.default_matmul_precision("highest"):
        outputs, _ = policy.outputs(observation)
    distribution = policy.distribution_from(outputs if stored_outputs is None else stored_outputs)
    return outputs, policy.to_env(distribution.mode(), observation)
