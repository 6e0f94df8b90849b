"""Compiling: JAX's and XLA's options, and the persistent cache."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from upswing.core.clock import Clock

_CPU_OPTIONS = {
    # XLA keeps to 256-bit vectors unless told that wider ones are welcome.
    "xla_cpu_prefer_vector_width": 512,
    # Our operations are too small to share among threads, and reusing buffers keeps them in the cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def as_key(data: Any) -> jax.Array:
    """A typed key from its two stored words, whatever generator the process defaults to."""
    return jax.random.wrap_key_data(data, impl="threefry2x32")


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
    """A jitted function with its leading, static arguments bound. It compiles at its first call, on the clock."""

    def __init__(self, jitted: Any, clock: Clock, *static: Any) -> None:
        self.jitted, self.clock, self.static = jitted, clock, static
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled is None:
            options = _CPU_OPTIONS if jax.default_backend() == "cpu" else None
            with self.clock.measure("compiling"):
                self._compiled = self.jitted.lower(*self.static, *arguments).compile(options)
        return self._compiled(*arguments)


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
        yield
    finally:
        _configure(before)


def _configure(values: dict[str, Any]) -> None:
    for name, value in values.items():
        jax.config.update(name, value)
    # JAX reads these options once, at its first compilation, unless it is reset.
    compilation_cache.reset_cache()
