"""Building exported C, and calling it through ctypes with structs that are read from its header."""

import ctypes
import re
import subprocess

import numpy as np

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wconversion", "-Wdouble-promotion", "-Wshadow"]
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
DTYPES = {"float": "f4", "double": "f8", "char": "i1", "short": "i2", "int": "i4", "long": "i8"}


def build(*words, compiler="gcc", folder=None):
    standard = "-std=c++11" if compiler == "g++" else "-std=c99"
    done = subprocess.run([compiler, standard, *STRICT, *map(str, words)], capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr


class Program:
    """An exported policy as firmware would use it. Readings are given in the order of the struct's members."""

    def __init__(self, export):
        self.prefix, header, library = export.source.stem, export.header.read_text(), export.source.with_suffix(".so")
        build("-shared", "-fPIC", export.source, export.test, "-o", library, "-lm")
        self.library = ctypes.CDLL(str(library))
        self.observation, self.action = (self._struct(header, name) for name in ("observation", "action"))
        # Garbage, which a reset must make harmless, and then bytes that nothing may touch.
        self.size = export.footprint.memory
        self.memory = np.full(self.size + 8, 255, np.uint8)
        self.reset()

    def _struct(self, header, name):
        body = re.search(rf"struct {self.prefix}_{name} {{(.*?)\n}}", header, re.DOTALL)[1]
        members = re.findall(r"^    (unsigned )?[a-z ]*?(\w+) (\w+)\[(\d+)\];", body, re.MULTILINE)
        fields = [(key, DTYPES[kind].replace("i", "u" if sign else "i"), (int(n),)) for sign, kind, key, n in members]
        return np.zeros(1, np.dtype(fields, align=True))

    def call(self, name, *arrays):
        return getattr(self.library, f"{self.prefix}_{name}")(*(ctypes.c_void_p(x.ctypes.data) for x in arrays))

    def reset(self):
        if self.size:
            self.call("reset", self.memory)

    def act(self, *readings):
        """The action's members, and the status."""
        for name, reading in zip(self.observation.dtype.names, readings, strict=True):
            self.observation[name] = np.ravel(reading)
        status = self.call("act_checked", self.observation, self.action, *[self.memory] * bool(self.size))
        assert (self.memory[self.size :] == 255).all()
        return [self.action[name][0].copy() for name in self.action.dtype.names], status
