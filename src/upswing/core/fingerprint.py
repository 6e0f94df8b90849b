"""A digest of Python objects that no file names, such as a class in a script. It is the same in every process."""

import contextlib
import dis
import functools
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

import gymnasium

from upswing.core import references
from upswing.core.imports import is_installed

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...))
# A space fills these in when it is first printed or sampled.
_SPACE_CACHES = ("low_repr", "high_repr", "_np_random")


class Fingerprint:
    """A digest of `values`, and of the constants, helpers and closures that their functions and classes read.

    What another process could import counts by its name alone, and is listed in `named`. Without `state`, the digest
    ignores whatever running the code may change: lists, dicts, an instance's attributes and assigned variables.
    """

    def __init__(self, values: Iterable[object], state: bool) -> None:
        self.named: set[str] = set()
        self.has_code = False
        self._state = state
        self._assigned: set[str] = set()
        # Each object is kept, so that no other can take its id.
        self._seen: dict[int, tuple[object, str]] = {}
        self.digest = self._of(tuple(values))

    def _of(self, value: object) -> str:
        if type(value) in _PLAIN:
            return hashlib.sha256(value).hexdigest() if type(value) is bytes else repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            if isinstance(value, set | frozenset) and (self._state or isinstance(value, frozenset)):
                parts = sorted(map(self._of, value))
            else:
                parts = [self._of(part) for part in self._parts(value)]
            self._seen[id(value)] = value, hashlib.sha256(repr(parts).encode()).hexdigest()
        return self._seen[id(value)][1]

    def _parts(self, value: object) -> Iterable[object]:
        if isinstance(value, tuple):
            return value
        if inspect.ismodule(value):
            self.named.add(f"{value.__name__}:")
            return [value.__name__]
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts
        if callable(value) and not references.is_placeholder(name := references.name_of(value)):
            self.named.add(name)
            return [references.short_name(name)]
        if inspect.isclass(value):
            return self._class_parts(value)
        if inspect.isfunction(value):
            return self._function_parts(value)
        return self._object_parts(value)

    def _class_parts(self, kind: type) -> Iterable[object]:
        for part in vars(kind).values():
            if inspect.isfunction(part):
                self._note_assignments(part.__code__)
        # These names hold Python's own bookkeeping, which pickling adds to.
        own = {name: part for name, part in vars(kind).items() if not name.startswith(("__", "_abc_"))}
        methods = {name: part for name, part in vars(kind).items() if inspect.isfunction(part)}
        return *self._variables(own | methods), kind.__bases__

    def _function_parts(self, function: FunctionType) -> Iterable[object]:
        code, read = function.__code__, {}
        self._note_assignments(code)
        if not is_installed(code.co_filename):
            self.has_code = True
            names = {step.argval for step in _instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
            read = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable may have no value yet.
                read[name] = cell.cell_contents
        return code, function.__defaults__, *self._variables(read | (function.__kwdefaults__ or {}))

    def _object_parts(self, value: object) -> Iterable[object]:
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, functools.partial):
            return value.func, value.args, *self._variables(value.keywords)
        if isinstance(value, staticmethod | classmethod) or (callable(value) and hasattr(value, "__wrapped__")):
            return [value.__wrapped__]
        if not self._state:
            return [type(getattr(value, "unwrapped", value))]
        if isinstance(value, gymnasium.Space):
            return type(value), *(item for item in sorted(vars(value).items()) if item[0] not in _SPACE_CACHES)
        if type(value) is list or type(value) is dict:
            return value.items() if isinstance(value, dict) else value
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # An object that cannot be pickled is reported by whatever needs to send it.
            return [type(value)]
        return [tuple(part) if isinstance(part, Iterator) else part for part in reduced]

    def _variables(self, values: dict[str, object]) -> list[tuple[str, object]]:
        return [(name, values[name]) for name in sorted(values) if self._state or name not in self._assigned]

    def _note_assignments(self, code: CodeType) -> None:
        stores = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
        self._assigned |= {step.argval for step in _instructions(code) if step.opname in stores}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The bytecode of a function, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
