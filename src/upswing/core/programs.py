"""Compiling jitted functions: the options for JAX and XLA, and the cache on disk."""

import contextlib
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache
from jax.typing import ArrayLike
from jaxtyping import PyTree

from upswing.core.clock import Clock
from upswing.core.errors import SettingError
from upswing.core.machine import available_memory
from upswing.core.types import Table

_CPU_OPTIONS: Table = {
    # XLA keeps to 256-bit vectors unless told that wider ones are allowed.
    "xla_cpu_prefer_vector_width": 512,
    # Our operations are too small to share among threads, and reusing buffers keeps them in the cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
_UNREADABLE_ENTRY = r"Error reading persistent compilation cache entry for '([\w.-]+)'"


def as_key(data: ArrayLike) -> jax.Array:
    """Make a JAX key from its two 32-bit words, whatever generator the process defaults to."""
    return jax.random.wrap_key_data(jax.numpy.asarray(data), impl="threefry2x32")


def start_backend() -> None:
    """If JAX has not started yet, start it so that CPU programs run in the calling thread.

    Handing each call to another thread triples the cost of acting on a host env, and we wait for every result anyway.
    """
    option = "jax_cpu_enable_async_dispatch"
    before = jax.config.values[option]
    jax.config.update(option, before and option.upper() in os.environ)
    try:
        jax.devices()
    finally:
        jax.config.update(option, before)


class Program:
    """A jitted function with its leading, static arguments bound. It compiles at its first call, timed by `clock`."""

    def __init__(self, jitted: jax.stages.Wrapped, clock: Clock, *static: object) -> None:
        self.jitted, self.clock, self.static = jitted, clock, static
        self._compiled: jax.stages.Compiled | None = None

    def __call__(self, *arguments: PyTree) -> PyTree:
        if self._compiled is None:
            on_cpu = jax.default_backend() == "cpu"
            with self.clock.measure("compiling"):
                compiled = self.jitted.lower(*self.static, *arguments).compile(_CPU_OPTIONS if on_cpu else None)
            if on_cpu:
                _refuse_oversized(compiled)
            self._compiled = compiled
        return self._compiled(*arguments)


def _refuse_oversized(compiled: jax.stages.Compiled) -> None:
    """Raise an error if XLA says that a program will not fit in memory. The system would kill it with no message."""
    sizes = compiled.memory_analysis()
    assert sizes
    needed, free = sizes.temp_size_in_bytes + sizes.output_size_in_bytes, available_memory()
    if needed > free:
        raise SettingError(
            f"A compiled step of this run needs {needed / 1e9:,.1f} GB of memory and {free / 1e9:,.1f} GB is free. "
            "Lower num_envs or rollout_steps, or use a smaller network."
        )


@contextlib.contextmanager
def persistent_cache(enabled: bool = True) -> Iterator[None]:
    """Keep compiled programs on disk while the block runs. A cache that the user set up is left as it is."""
    if not enabled or jax.config.values["jax_compilation_cache_dir"] is not None:
        yield
        return
    folder = platformdirs.user_cache_path("upswing") / "compiled"
    try:
        # The cache holds machine code, so nobody else may write to it.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        logging.getLogger("upswing").warning("Compiled programs will not be cached: %s", error)
        yield
        return
    # No size limit: JAX's eviction fails for good once a process has been killed between its two writes.
    wanted = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.0}
    before = {name: jax.config.values[name] for name in wanted}
    _configure(wanted)
    try:
        with _replacing_unreadable_entries(folder):
            yield
    finally:
        _configure(before)


@contextlib.contextmanager
def _replacing_unreadable_entries(folder: Path) -> Iterator[None]:
    """Delete the cache entries that JAX cannot read. A kill or a full disk can leave one, and JAX never replaces it.

    JAX warns, compiles the program, and stores it if the entry has gone by then. The warning names only the function,
    so that function's other entries go too.
    """
    show = warnings.showwarning

    def remove_or_show(message: Warning | str, *place: Any, **more: Any) -> None:
        if found := re.match(_UNREADABLE_ENTRY, str(message)):
            with contextlib.suppress(OSError):
                for entry in folder.glob(f"{found[1]}-*"):
                    entry.unlink(missing_ok=True)
        else:
            show(message, *place, **more)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _UNREADABLE_ENTRY)
        warnings.showwarning = remove_or_show
        yield


def _configure(values: Table) -> None:
    for name, value in values.items():
        jax.config.update(name, value)
    # JAX reads these options once, at its first compilation, unless it is reset.
    compilation_cache.reset_cache()
