"""The container of policies and checkpoints: a safetensors file with a JSON header and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from upswing.core.errors import StorageError
from upswing.storage.files import check_version, write_atomically

Tensors = dict[str, np.ndarray]


def write_tensors(path: Path, kind: str, version: int, header: dict[str, Any], tensors: Tensors) -> None:
    header = json.loads(json.dumps({**header, "kind": kind, "format_version": version}))
    # safetensors reads an array's memory as it lies, so each must be contiguous.
    tensors = {name: np.require(array, requirements="C") for name, array in tensors.items()}
    text = json.dumps({**header, "sha256": _checksum(header, tensors)})
    write_atomically(path, safetensors.numpy.save(tensors, {"upswing": text}))


def read_tensors(path: Path, kind: str, version: int) -> tuple[dict[str, Any], Tensors]:
    try:
        with safetensors.safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {}).get("upswing", "{}"))
            if not isinstance(header, dict) or "kind" not in header:
                raise StorageError(f"{path} is a safetensors file, but not an upswing {kind}.")
            if header["kind"] != kind:
                raise StorageError(f"{path} is an upswing {header['kind']}, not a {kind}.")
            check_version(path, header.get("format_version"), version)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, ValueError) as error:
        raise StorageError(f"{path} is truncated, or is not an upswing {kind} ({error}).") from error
    if header.pop("sha256", None) != _checksum(header, tensors):
        raise StorageError(f"{path} is damaged: its contents do not match its checksum.")
    return header, tensors


def name_arrays(tree: Any, prefix: str) -> Tensors:
    """A pytree's arrays by their paths, which unlike positions survive a change in the order of fields."""
    return {_name(prefix, path): np.asarray(_data(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}


def fill_arrays(template: Any, tensors: Tensors, prefix: str) -> Any:
    """`template` with each array replaced by its namesake. Raises `ValueError` unless they match one to one."""
    unused = {name for name in tensors if name.startswith(f"{prefix}.") or name == prefix}

    def fill(path: Any, leaf: Any) -> Any:
        name, wanted = _name(prefix, path), _data(leaf)
        if name not in unused:
            raise ValueError(f"it has no array {name}")
        unused.remove(name)
        if (tensors[name].shape, tensors[name].dtype) != (wanted.shape, wanted.dtype):
            found = f"{tensors[name].dtype}{list(tensors[name].shape)}"
            raise ValueError(f"{name} is {found}, not {wanted.dtype}{list(wanted.shape)}")
        return (
            jax.random.wrap_key_data(jnp.asarray(tensors[name]), impl=jax.random.key_impl(leaf))
            if _is_key(leaf)
            else tensors[name]
        )

    filled = jax.tree.map_with_path(fill, template)
    if unused:
        raise ValueError(f"it has an extra array {min(unused)}")
    return filled


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}" if path else prefix


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _checksum(header: dict[str, Any], tensors: Tensors) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name}:{array.dtype}:{list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
