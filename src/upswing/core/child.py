"""Child processes. Neither a child nor any process that it starts outlives the parent.

Each is a fresh interpreter: forking after JAX has started can deadlock, and multiprocessing's spawn would run the
user's script again.
"""

import contextlib
import importlib
import os
import signal
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

from upswing.core.garbage import importing_libraries, own_process
from upswing.core.streams import safe_streams
from upswing.core.watchdog import CallStatus, share_with_parent

_POLL_SECONDS = 0.002
# A user may have set these through `jax.config`, and JAX also reads each from the environment.
_JAX_SETTINGS = (
    *("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl", "jax_threefry_partitionable"),
    *("jax_numpy_rank_promotion", "jax_numpy_dtype_promotion", "jax_debug_nans", "jax_debug_infs"),
    *("jax_enable_compilation_cache", "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"),
)


def inherited_variables() -> dict[str, str]:
    """The environment of a child that started now."""
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return {**os.environ, "PYTHONPATH": path, **_jax_variables()}


class Child:
    """A process that runs `serve(connection)` from `module`, with `variables` added to its environment.

    It has this process's JAX settings. Its JAX sees only the CPU, unless `variables` say otherwise.
    """

    def __init__(self, module: str, cwd: Path | None = None, **variables: str) -> None:
        ours, theirs = socket.socketpair()
        self.status, self.variables = CallStatus(), inherited_variables() | variables
        descriptors = theirs.fileno(), self.status.descriptor
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, module, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                cwd=cwd,
                pass_fds=descriptors,
                env=self.variables,
                # Ctrl-C goes to the terminal's whole process group, and is the parent's to handle.
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())

    def send(self, message: object) -> None:
        """Send anything, the user's own classes and lambdas included."""
        self.send_bytes(cloudpickle.dumps(message))

    def send_bytes(self, message: bytes) -> None:
        # If the child has died, the receive that follows reports it.
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(message)

    def stop(self, patience: float) -> str:
        """Give the process `patience` seconds to end by itself, and say how it ended."""
        self.connection.close()
        # `Popen.wait` would look less and less often, and so double the wait.
        deadline = time.monotonic() + patience
        while self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if self.process.returncode is None:
            _kill_descendants(self.process.pid)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        code = self.process.wait()
        assert self.process.stdin
        self.process.stdin.close()
        self.status.close()
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


def _jax_variables() -> dict[str, str]:
    values = sys.modules["jax"].config.values if "jax" in sys.modules else {}
    settings = {name.upper(): str(values[name]) for name in _JAX_SETTINGS if values.get(name) is not None}
    return settings | {"JAX_PLATFORMS": "cpu", "JAX_PLATFORM_NAME": ""}


def _kill_descendants(pid: int) -> None:
    """Kill the descendants that have left the process group of `pid`, each with its own group."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if (group := os.getpgid(descendant.pid)) != pid:
                    os.killpg(group, signal.SIGKILL)


def _fork_guard(connection: int) -> None:
    """Fork a process that ends this one with its parent. A thread could not, while a C call holds the GIL."""
    guarded = os.getpid()
    if os.fork():
        return
    try:
        os.close(connection)
        # The parent never writes to this pipe, so the read returns only when it dies, however it dies.
        os.read(0, 1)
        _kill_descendants(guarded)
    finally:
        os.killpg(guarded, signal.SIGKILL)


def _serve(module: str, connection: int, status: int) -> None:
    _fork_guard(connection)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Programs that an env starts must not hold the connection open after this process has died.
    os.set_inheritable(connection, False)
    share_with_parent(status)
    with safe_streams(), contextlib.suppress(EOFError, ConnectionError):
        own_process()
        with importing_libraries():
            program = importlib.import_module(module)
        program.serve(Connection(connection))


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
