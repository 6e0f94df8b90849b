"""Settings whose value is either the name of something built in or the user's own code."""

from collections.abc import Callable, Collection
from typing import Any

from upswing.core import references
from upswing.core.errors import SettingError, nearest
from upswing.settings.fields import Code


def load_code(setting: str, value: Code, built_in: Collection[str]) -> Callable[..., Any] | None:
    """The function or class that `value` stands for, or None if it is one of the `built_in` names."""
    if not isinstance(value, str) or references.is_reference(value):
        return references.load(value)
    if value not in built_in:
        choices = f"{', '.join(built_in)}, or file.py:Name"
        raise SettingError(f"{setting} cannot be '{value}': it is one of {choices}. {nearest(value, built_in)}")
    return None
