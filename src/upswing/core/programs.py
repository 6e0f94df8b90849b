"""Compiling jitted functions: the options for JAX and XLA, and the cache on disk."""

import contextlib
import functools
import logging
import os
import re
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jaxlib
import numpy as np
import platformdirs
from jax.experimental.compilation_cache import compilation_cache
from jax.typing import ArrayLike
from jaxtyping import PyTree

from upswing.core.clock import Clock
from upswing.core.devices import on_gpu
from upswing.core.errors import SettingError
from upswing.core.executables import compile_call, load_call, load_chain, part_path, trim
from upswing.core.garbage import gc_paused
from upswing.core.machine import available_memory
from upswing.core.one_kernel import ONE_KERNEL_OPTIONS, can_be_one_kernel, is_small_loop, run_as_one_kernel
from upswing.core.program_key import Key, program_key, signature
from upswing.core.small_products import has_any_size
from upswing.core.splitting import HOT, Chain, Part, split
from upswing.core.types import Table

_CPU_OPTIONS: Table = {
    # XLA keeps to 256-bit vectors unless told that wider ones are allowed.
    "xla_cpu_prefer_vector_width": 512,
    # Our operations are too small to share among threads, and reusing buffers keeps them in the cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# These cut the time to compile to a quarter. Later releases of XLA may lack them, and the user's own level is kept.
LIGHT_OPTIONS: Table = (
    {
        "xla_backend_optimization_level": 1,
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    if jaxlib.__version__.startswith("0.10.") and "xla_backend_optimization_level" not in os.getenv("XLA_FLAGS", "")
    else {}
)
# A split program's arrays are small. Summing them in stages, or sharing them among threads, only adds kernels.
_PART_OPTIONS: Table = {
    "xla_backend_optimization_level": 1,
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
}
MOST_CACHED_BYTES, _MOST_IN_MEMORY = 500_000_000, 256
_UNREADABLE_ENTRY = r"Error reading persistent compilation cache entry for '([\w.-]+)'"

Effort = Literal["full", "light", "split", "one-kernel"]
"""How to compile for a CPU.

A light program has so little to do that it is better compiled quickly than well. A split one is light but for its
loops. One kernel suits a loop of tiny operations. A program that cannot be split, or be one kernel, gets full effort.
"""
Executable = jax.stages.Compiled | Chain

_folders: list[Path] = []
"""The folder of each `persistent_cache` that is open."""
_in_memory: dict[Path, Executable] = {}
_bytes_needed: weakref.WeakKeyDictionary[jax.stages.Compiled, int] = weakref.WeakKeyDictionary()
"""XLA takes tens of milliseconds to say, and a study's runs share their programs."""
_generation = jax.make_user_context()


def as_key(data: ArrayLike) -> jax.Array:
    """Make a JAX key from its two 32-bit words, whatever generator the process defaults to."""
    # Unlike `jnp.asarray`, this compiles nothing.
    words = data if isinstance(data, jax.Array) else jax.device_put(np.asarray(data))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


class _Begun(NamedTuple):
    traced: jax.stages.Traced | None
    finish: Callable[[], Executable | None]
    """The work that any thread can do. It gives None if the cache's entry turns out to be damaged."""


class Program:
    """A jitted function with its leading, static arguments bound. It compiles at its first call, timed by `clock`.

    Within `persistent_cache`, one that holds none of the user's code is loaded without being traced.
    """

    def __init__(self, jitted: jax.stages.Wrapped, clock: Clock, *static: object, effort: Effort = "full") -> None:
        self.jitted, self.clock, self.static, self._effort = jitted, clock, static, effort
        self._compiled: Executable | None = None
        self._begun: dict[object, Callable[[], Executable | None]] = {}

    def __call__(self, *arguments: PyTree) -> PyTree:
        if self._compiled is None:
            with self.clock.measure("compiling"):
                finish = self._begun.pop(signature(arguments), None) if self._begun else None
                compiled = (finish or self._begin(arguments).finish)() or self._begin(arguments, load=False).finish()
            assert compiled
            if not on_gpu():
                for part in compiled.parts if isinstance(compiled, Chain) else [compiled]:
                    _refuse_oversized(part)
            self._compiled = compiled
        return self._compiled(*arguments)

    def compile_ahead(self, *arguments: PyTree) -> Callable[[], PyTree]:
        """Start compiling or loading in another thread, for arguments like these.

        Gives a function for the shapes of the results, which may have to wait for a program to load.
        """
        with self.clock.measure("compiling"):
            begun, thread = self._begin(arguments), ThreadPoolExecutor(1)
            finish = self._begun[signature(arguments)] = thread.submit(begun.finish).result
            thread.shutdown(wait=False)

        def shapes() -> PyTree:
            with self.clock.measure("compiling"):
                return (begun.traced or finish() or self.jitted.trace(*self.static, *arguments)).out_info

        return shapes

    def _begin(self, arguments: tuple[PyTree, ...], load: bool = True) -> _Begun:
        """Find the program in the cache, or else trace it. JAX's settings for tracing are those of this thread."""
        if on_gpu():
            traced = self.jitted.trace(*self.static, *arguments)
            return _Begun(traced, functools.partial(traced.lower().compile, _gpu_options()))
        if not (_folders and (key := self._key(arguments))):
            return self._trace(arguments, None)
        path, inputs = _folders[-1] / f"call-{key.digest}", jax.tree.structure((arguments, {}))
        found = _in_memory.pop(path, None)
        if found or (load and (path.exists() or part_path(path, 0).exists())):
            return _Begun(None, lambda: _remember(path, found or load_call(path, inputs) or load_chain(path, inputs)))
        # JAX's own caches may hold traces of code that has since been patched, or is no longer.
        with _generation(key.generation):
            begun = self._trace(arguments, path)
        return begun._replace(finish=lambda: _remember(path, begun.finish()))

    def _key(self, arguments: tuple[PyTree, ...]) -> Key | None:
        """None for a program that holds any of the user's code."""
        options = _CPU_OPTIONS, LIGHT_OPTIONS, _PART_OPTIONS, has_any_size()
        return program_key(self.jitted, (self.static, self._effort, options), arguments)

    def _trace(self, arguments: tuple[PyTree, ...], path: Path | None) -> _Begun:
        """Trace the program for a CPU. Its machine code will be stored under any `path`."""
        with gc_paused():
            traced = self.jitted.trace(*self.static, *arguments)
            if self._effort == "split" and LIGHT_OPTIONS and (parts := split(traced)):
                wait = _compile_side_by_side(parts, path, is_ours=bool(self._key(arguments)))
                return _Begun(traced, lambda: Chain(jax.tree.structure((arguments, {})), wait()))
            whole = traced.jaxpr.jaxpr
            is_one = self._effort == "one-kernel" and is_small_loop(whole) and can_be_one_kernel(whole)
            if is_one and self._key(arguments):
                lowered, options = _lower_as_one_kernel(traced, arguments), LIGHT_OPTIONS | ONE_KERNEL_OPTIONS
            else:
                lowered, options = traced.lower(), LIGHT_OPTIONS if self._effort == "light" else {}
        return _Begun(traced, functools.partial(_compile, path, lowered, options))


def _compile(path: Path | None, lowered: jax.stages.Lowered, options: Table) -> jax.stages.Compiled:
    return compile_call(path, lowered, _CPU_OPTIONS | options) if path else lowered.compile(_CPU_OPTIONS | options)


def _lower_as_one_kernel(traced: jax.stages.Traced, arguments: PyTree) -> jax.stages.Lowered:
    def program(*arguments: PyTree) -> PyTree:
        return traced.out_tree.unflatten(run_as_one_kernel(traced.jaxpr, jax.tree.leaves(arguments)))

    return jax.jit(program).lower(*arguments)


def _compile_side_by_side(
    parts: list[Part], path: Path | None, is_ours: bool
) -> Callable[[], list[jax.stages.Compiled]]:
    """Start each part in a thread of its own. Gives a function that waits for them."""
    threads, futures = ThreadPoolExecutor(len(parts)), {}
    # The hot part takes longest, and would otherwise end alone while the other cores are idle.
    for index in sorted(range(len(parts)), key=lambda index: index != HOT):
        is_one = is_ours and has_any_size() and can_be_one_kernel(parts[index].jaxpr.jaxpr)
        options = LIGHT_OPTIONS | ONE_KERNEL_OPTIONS if is_one else {} if index == HOT else LIGHT_OPTIONS
        lowered = parts[index].lower(as_one_kernel=is_one)
        futures[index] = threads.submit(_compile, path and part_path(path, index), lowered, _PART_OPTIONS | options)
    threads.shutdown(wait=False)
    return lambda: [futures[index].result() for index in range(len(parts))]


def _remember(path: Path, compiled: Executable | None) -> Executable | None:
    if compiled:
        _in_memory[path] = compiled
    for oldest in list(_in_memory)[:-_MOST_IN_MEMORY]:
        _in_memory.pop(oldest, None)
    return compiled


def _gpu_options() -> Table:
    """Unless XLA_FLAGS has a say, rule out atomic sums and kernels chosen by timing. No run would repeat with them."""
    option = "xla_gpu_deterministic_ops"
    return {} if option in os.environ.get("XLA_FLAGS", "") else {option: True}


def _refuse_oversized(compiled: jax.stages.Compiled) -> None:
    """Raise an error if XLA says that a program will not fit in memory. The system would kill it with no message."""
    if compiled not in _bytes_needed:
        sizes = compiled.memory_analysis()
        assert sizes
        _bytes_needed[compiled] = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    needed, free = _bytes_needed[compiled], available_memory()
    if needed > free:
        raise SettingError(
            f"A compiled step of this run needs {needed / 1e9:,.1f} GB of memory and {free / 1e9:,.1f} GB is free. "
            "Lower num_envs or rollout_steps, or use a smaller network."
        )


@contextlib.contextmanager
def persistent_cache(enabled: bool = True) -> Iterator[None]:
    """Keep compiled programs on disk while the block runs. A cache of JAX's that the user set up is left as it is."""
    with contextlib.ExitStack() as undo:
        if enabled and jax.config.values["jax_enable_compilation_cache"] and (folder := _private_folder()):
            if not _folders:
                undo.callback(trim, folder, MOST_CACHED_BYTES)
            _folders.append(folder)
            undo.callback(_folders.pop)
            if jax.config.values["jax_compilation_cache_dir"] is None:
                # JAX's own size limit is not used: it fails for good once a process is killed between two writes.
                wanted = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.0}
                undo.callback(_configure, {name: jax.config.values[name] for name in wanted})
                _configure(wanted)
                undo.enter_context(_replacing_unreadable_entries(folder))
        yield


def _private_folder() -> Path | None:
    """The cache holds machine code, so it is used only if nobody else can write to it."""
    folder = platformdirs.user_cache_path("upswing") / "compiled"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            raise OSError(f"other users can write to {folder}. Delete it, or set compilation_cache to false.")
    except OSError as error:
        logging.getLogger("upswing").warning("Compiled programs will not be cached: %s", error)
        return None
    return folder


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
