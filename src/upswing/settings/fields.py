"""Declaring a setting, and checking a value for it. Keywords, TOML values and flags all pass through here."""

import dataclasses
import functools
import math
import operator
import os
import re
import types
import typing
from collections.abc import Callable, Collection
from typing import Any, Literal, get_args, get_origin

from upswing.core import references
from upswing.core.errors import SettingError, nearest
from upswing.core.types import Table
from upswing.settings import literals
from upswing.settings.schedule import Schedule

Code = str | Callable[..., Any]
"""A function or class, or its name as `file.py:Name` or `package.module:Name`."""

Group = typing.TypeVar("Group")
_PLAIN_NUMBER = re.compile(r"\d{1,15}(\.\d+)?(e-?\d\d?)?", re.ASCII)
_LIMITS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}


def setting(
    default: Any, help: str, *, at_least: float | None = None, above: float | None = None, at_most: float | None = None
) -> Any:
    """A dataclass field with the text that `--help` shows and the range that is allowed."""
    limits = {"at_least": at_least, "above": above, "at_most": at_most}
    metadata = {"help": help, "limits": {name: limit for name, limit in limits.items() if limit is not None}}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def inherited(group: type, name: str, default: object) -> Any:
    """Declare a setting of the base class `group` again, with another default."""
    (field,) = (field for field in dataclasses.fields(group) if field.name == name)
    return dataclasses.field(default=default, metadata=field.metadata)


@dataclasses.dataclass(frozen=True)
class Setting:
    """One declared setting: its type (`kind`), whether it may be None, its default, help text and limits."""

    name: str
    kind: Any
    optional: bool
    default: Any
    help: str
    limits: dict[str, float]

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def is_collection(self) -> bool:
        return get_origin(self.kind) in (tuple, dict)

    def parse(self, value: object, schedules: bool = False) -> Any:
        """Convert `value` to this setting's type and check its range, or raise a `SettingError`."""
        if self.optional and (value is None or (isinstance(value, str) and value.lower() == "none")):
            return None
        try:
            if schedules and self.kind is float and (isinstance(value, Schedule) or _is_text_with(value, ":")):
                schedule = Schedule(str(value))
                self._check_range(_convert(float, schedule.start), _convert(float, schedule.end))
                return schedule
            if self.choices and not (isinstance(value, str) and value in self.choices):
                raise ValueError(f"it is one of {', '.join(self.choices)}. {nearest(str(value), self.choices)}")
            parsed = _convert(self.kind, value)
            self._check_range(*(parsed if isinstance(parsed, tuple) else (parsed,)))
        except ValueError as error:
            raise SettingError(f"{self.name} cannot be {literals.as_typed(value)!r:.80}: {error}") from None
        return parsed

    def _check_range(self, *numbers: float) -> None:
        if not all(_LIMITS[name](number, limit) for number in numbers for name, limit in self.limits.items()):
            allowed = " and ".join(f"{name.replace('_', ' ')} {limit}" for name, limit in self.limits.items())
            raise ValueError(f"it must be {allowed}")


@functools.cache
def settings_of(group: type) -> dict[str, Setting]:
    """The settings that a dataclass declares, by name."""
    hints = typing.get_type_hints(group)
    found = {}
    for field in dataclasses.fields(group):
        kind = hints[field.name]
        members = get_args(kind) if get_origin(kind) in (types.UnionType, typing.Union) else (kind,)
        optional = type(None) in members
        kind = functools.reduce(operator.or_, [member for member in members if member is not type(None)])
        # A class from a script reaches another process by value, where its MISSING is a copy.
        default = field.default_factory() if callable(field.default_factory) else field.default
        help, limits = field.metadata.get("help", ""), field.metadata.get("limits", {})
        found[field.name] = Setting(field.name, kind, optional, default, help, limits)
    return found


def parse_group(group: type[Group], values: Table, schedules: bool = False) -> Group:
    """Build a dataclass of settings from those of `values` that belong to it. With `schedules`, a float may be one."""
    known = settings_of(typing.cast(type, group))
    return group(**{name: one.parse(values.get(name, one.default), schedules) for name, one in known.items()})


def _is_text_with(value: object, part: str) -> bool:
    return isinstance(value, str) and part in value


def _is_valid_as_it_is(kind: object, value: object) -> bool:
    """Defaults and presets are, so a run that sets nothing else is spared the import of pydantic."""
    if type(value) is str:
        return value.isascii() and (kind in (str, object, Code) or value in get_args(kind))
    if type(value) is float:
        return kind is float and math.isfinite(value)
    return kind in (int, bool) and type(value) is kind


def _convert(kind: object, value: Any) -> Any:
    if _is_valid_as_it_is(kind, value):
        return value
    # The usual flags are spared that import too.
    if type(value) is str and _PLAIN_NUMBER.fullmatch(value) and (kind is float or (kind is int and value.isdigit())):
        return float(value) if kind is float else int(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind in (int, float) and isinstance(value, bool):
        raise ValueError("it must be a number")
    if kind is float and _is_text_with(value, ","):
        raise ValueError("a number takes a decimal point, and no comma")
    if kind is int:
        literals.refuse_grouped(value)
    if kind is int and _is_text_with(str(value).lower(), "e"):
        value = _convert(float, value)
    if get_origin(kind) is tuple:
        items = (value,) if isinstance(value, str | int | float) else value
        items = items if isinstance(items, tuple | list) else _convert(list, items)
        for item in items:
            literals.refuse_grouped_list(str(item))
        parts = [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]
        parts = [part.strip() if isinstance(part, str) else part for part in parts]
        return tuple(_convert(get_args(kind)[0], part) for part in parts if part != "")
    if get_origin(kind) is dict and isinstance(value, str | list):
        value = literals.parse_pairs([value] if isinstance(value, str) else value)
    if get_origin(kind) is dict and isinstance(value, dict) and not value:
        return {}
    import pydantic

    try:
        return _validator(kind)(literals.with_plain_floats(value))
    except pydantic.ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].replace("Input should", "it must")) from None


@functools.cache
def _validator(kind: Any) -> Callable[[object], object]:
    import pydantic

    config = pydantic.ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(kind, config=config).validate_python


def load_code(setting: str, value: Code, built_in: Collection[str]) -> Callable[..., Any] | None:
    """The function or class that `value` stands for, or None if it is one of the `built_in` names."""
    if not isinstance(value, str) or references.is_reference(value):
        return references.load(value)
    if value not in built_in:
        choices = f"{', '.join(built_in)}, or file.py:Name"
        raise SettingError(f"{setting} cannot be '{value}': it is one of {choices}. {nearest(value, built_in)}")
    return None
