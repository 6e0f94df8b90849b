"""Recording which simulator this process is calling, where another process can read it.

A process that has crashed, or that hangs in a C call, cannot say so itself.
"""

import contextlib
import mmap
import os
import struct
import subprocess
import tempfile
import time
from typing import NamedTuple

# The status is a line of text ("+" and the simulator's name, during a call), then a core that the parent asks the
# process to move to (counted from 1), and then the call's start, limit and step.
_CORE, _TIMES = struct.Struct("i"), struct.Struct("ddq")
_CORE_AT, _TIMES_AT = 252, 256
_INSIDE, _OUTSIDE = b"+-"
# This script waits for its input to close, which happens when this process ends. Its output is the status file.
_REPORTER = """exec 3<&0; (
read -r _ <&3; read -r line <&1
case $line in +*) printf '%s\\n' "upswing: the process died inside ${line#+}. If that simulator crashes now and then, \
env_restarts=N makes it again and goes on." >&2;; esac
) &"""


class Call(NamedTuple):
    """A call to a simulator: its name, the seconds that it has taken so far, and the seconds that it may take."""

    name: str
    seconds: float
    patience: float
    step: int
    """Which step of a rollout or an episode it is, from 1, or else 0."""


class CallStatus:
    """Shared memory in which one process records its current simulator call for another to read."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            with tempfile.TemporaryFile() as file:
                file.truncate(_TIMES_AT + _TIMES.size)
                descriptor = os.dup(file.fileno())
        os.set_inheritable(descriptor, False)
        self.descriptor, self.memory = descriptor, mmap.mmap(descriptor, 0)

    def read(self) -> Call | None:
        """The call that is under way, if there is one."""
        if self.memory[0] != _INSIDE:
            return None
        started, patience, step = _TIMES.unpack_from(self.memory, _TIMES_AT)
        name = self.memory[1:_CORE_AT].partition(b"\n")[0].decode(errors="replace")
        return Call(name, time.monotonic() - started, patience, step)

    @property
    def last_start(self) -> float:
        """When the latest call began, by `time.monotonic`, or 0."""
        return float(_TIMES.unpack_from(self.memory, _TIMES_AT)[0])

    def last_step(self) -> int:
        """The `step` of the latest call."""
        return int(_TIMES.unpack_from(self.memory, _TIMES_AT)[2])

    def ask_to_move(self, core: int) -> None:
        self.memory[_CORE_AT:_TIMES_AT] = _CORE.pack(core + 1)

    def close(self) -> None:
        self.memory.close()
        os.close(self.descriptor)


_status: CallStatus | None = None


def stalled(seconds: float) -> str:
    """The message for a call that ran out of time."""
    return f"stalled: no answer in {seconds:g} s. If it is only slow, raise worker_timeout."


def share_with_parent(descriptor: int) -> None:
    """Record this process's simulator calls in the `CallStatus` that its parent made."""
    global _status
    _status = CallStatus(descriptor)


class SimulatorCall:
    """A `with` block that marks a call to a simulator. A parent process allows it `patience` seconds."""

    def __init__(self, name: str, patience: float) -> None:
        self._line, self._patience = b"+" + name.encode()[: _CORE_AT - 2] + b"\n", patience
        self.step = 0
        self._memory = (_status or _start_reporter()).memory

    def __enter__(self) -> None:
        # `pack_into` would first write zeros, which the parent could take for a stall.
        self._memory[_TIMES_AT:] = _TIMES.pack(time.monotonic(), self._patience, self.step)
        self._memory[: len(self._line)] = self._line

    def next_step(self, now: float) -> None:
        """Inside the block, mark the start of a further call, which has the whole `patience` again."""
        self.step += 1
        self._memory[_TIMES_AT:] = _TIMES.pack(now, self._patience, self.step)

    def take_move(self) -> int | None:
        """The core that the parent has asked this process to move to since the last call, if any."""
        if not (core := _CORE.unpack_from(self._memory, _CORE_AT)[0]):
            return None
        self._memory[_CORE_AT:_TIMES_AT] = _CORE.pack(0)
        return int(core - 1)

    def __exit__(self, *error: object) -> None:
        self._memory[0] = _OUTSIDE


def _start_reporter() -> CallStatus:
    """For a process with no parent watching, start a shell that names the simulator if the process dies inside it."""
    global _status
    _status = CallStatus()
    with contextlib.suppress(OSError):
        theirs, _ours_until_exit = os.pipe()
        with os.fdopen(theirs) as lifeline:
            command = ["/bin/sh", "-c", _REPORTER]
            subprocess.run(command, stdin=lifeline, stdout=_status.descriptor, start_new_session=True)
    return _status
