"""Envs whose copies share something, cannot exist twice, or break. Workers import this, so JAX is not here."""

import os
import random
import socket
import time
from pathlib import Path

import numpy as np
from fake_envs import Counter, Noisy


class ClassCount(Counter):
    """Its count is in a list that belongs to the class."""

    tally = [0]
    count = property(lambda self: self.tally[0], lambda self, count: self.tally.__setitem__(0, count))


class FileCount(Counter):
    def __init__(self, folder):
        super().__init__()
        self.file = Path(folder) / "count"

    @property
    def count(self):
        return len(self.file.read_bytes())

    @count.setter
    def count(self, count):
        self.file.write_bytes(b"." * count)


class NumberedFile(FileCount):
    def __init__(self, folder, copy_index):
        super().__init__(folder)
        self.file = Path(folder) / str(copy_index)


class Solver(Counter):
    """Each step passes its action to a slow solver through one file, which is safe only in turns."""

    def __init__(self, folder):
        super().__init__()
        self.file, self.draft = Path(folder) / "input", Path(folder) / str(os.getpid())

    def step(self, action):
        self.draft.write_text(str(action[0]))
        self.draft.replace(self.file)
        time.sleep(0.02)
        observation, _, *rest = super().step(action)
        return observation, float(self.file.read_text()), *rest


class GlobalDice(Counter):
    """It draws from both global streams, which it seeds only if told to."""

    def __init__(self, seeds=True):
        super().__init__(length=5)
        self.seeds = seeds

    def reset(self, *, seed=None, options=None):
        if self.seeds and seed is not None:
            np.random.seed(seed)
            random.seed(seed)
        return super().reset()

    def observe(self):
        return np.float32([abs(np.random.normal()) + random.random()])


class Listener(Noisy):
    def __init__(self, port):
        super().__init__(length=5)
        self.socket = socket.create_server(("127.0.0.1", port))

    def close(self):
        self.socket.close()


class BreaksOnce(Counter):
    """The first copy to find the file `fuse` at step `at` of an episode takes it, and fails."""

    def __init__(self, fuse, fault="raise", at=2, length=3):
        super().__init__(length)
        self.fuse, self.fault, self.at = Path(fuse), fault, at

    def observe(self):
        if self.count == self.at:
            try:
                self.fuse.unlink()
            except FileNotFoundError:
                return super().observe()
            if self.fault == "crash":
                os.kill(os.getpid(), 9)
            if self.fault == "hang":
                time.sleep(600)
            raise OSError("the licence server is busy")
        return super().observe()
