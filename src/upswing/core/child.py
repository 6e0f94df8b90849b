"""A child process that answers over a connection, and never outlives its parent.

It is a fresh interpreter. Forking after JAX has started can deadlock, and multiprocessing's spawn would run the user's
script again.
"""

import contextlib
import importlib
import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle


class Child:
    def __init__(self, module: str, cwd: Path | None = None, **variables: str) -> None:
        """Start a process that calls `serve(connection)` in `module`, with more environment `variables`."""
        ours, theirs = socket.socketpair()
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                cwd=cwd,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": path, **variables},
                # Ctrl-C goes to the terminal's whole process group, and is the parent's to handle.
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())

    def send(self, message: Any) -> None:
        """Send anything, the user's own classes and lambdas included."""
        self.send_bytes(cloudpickle.dumps(message))

    def send_bytes(self, message: bytes) -> None:
        # A dead child is found by the receive that follows.
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(message)

    def stop(self, patience: float) -> str:
        """Give the process `patience` seconds to end by itself, and say how it ended."""
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        code = self.process.wait()
        assert self.process.stdin
        self.process.stdin.close()
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


def _exit_with_parent(lifeline: int) -> None:
    """The parent never writes to this pipe, so the read returns only when it dies, however it dies."""
    os.read(lifeline, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Programs that an env starts must not hold the connection open after this process has died.
    os.set_inheritable(int(sys.argv[2]), False)
    with contextlib.suppress(EOFError, ConnectionError):
        importlib.import_module(sys.argv[1]).serve(Connection(int(sys.argv[2])))
