"""The device that a run computes on: the CPU, or a GPU. Any other accelerator that JAX has counts as a GPU."""

import contextlib
import os
from collections.abc import Iterator

import jax

from upswing.core.errors import SettingError
from upswing.core.small_products import asking_for_any_size


def start_backend() -> None:
    """If JAX has not started yet, start it so that CPU programs run in the calling thread.

    Handing each call to another thread triples the cost of acting on a host env, and we wait for every result anyway.
    """
    # JAX would take three quarters of a GPU's memory at its first use, and leave none for worker processes.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    option = "jax_cpu_enable_async_dispatch"
    before = jax.config.values[option]
    jax.config.update(option, before and option.upper() in os.environ)
    try:
        with asking_for_any_size():
            jax.devices()
    finally:
        jax.config.update(option, before)


def gpus() -> list[jax.Device]:
    start_backend()
    return list(filter(_is_gpu, jax.local_devices()))


def on_gpu() -> bool:
    """Whether what is traced or compiled now is for a GPU. JAX's caches of traces depend on the default device too."""
    return _is_gpu(_default_device())


def find_gpu(device: str) -> jax.Device | None:
    """The GPU that the setting `device` allows, if there is one. It is JAX's default device, or else the first."""
    found = [] if device == "cpu" else gpus()
    if device == "gpu" and not found:
        platforms = jax.config.values["jax_platforms"]
        fix = f"Unset JAX_PLATFORMS, which is {platforms}" if platforms else "Install upswing[cuda] and NVIDIA's driver"
        raise SettingError(f"device is gpu, but JAX finds no GPU. {fix}, or set device to cpu.")
    return (_default_device() if on_gpu() else found[0]) if found else None


@contextlib.contextmanager
def computing_on(gpu: jax.Device | None) -> Iterator[None]:
    """Put new arrays and programs on `gpu`, or with None on the CPU."""
    with contextlib.ExitStack() as settings:
        if gpu:
            settings.enter_context(jax.default_device(gpu))
            # A GPU would multiply with 10 bits, and the update would see another policy than the one that acted.
            precision = jax.config.values["jax_default_matmul_precision"] or "highest"
            settings.enter_context(jax.default_matmul_precision(precision))
        # JAX_PLATFORMS=cuda leaves JAX without its CPU backend.
        elif gpus() and "cpu" in (jax.config.values["jax_platforms"] or "cpu"):
            settings.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        yield


def _is_gpu(device: jax.Device) -> bool:
    return device.platform != "cpu"


def _default_device() -> jax.Device:
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
