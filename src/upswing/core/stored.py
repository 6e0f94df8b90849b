"""The names under which arrays are stored in files. They are declared, so renaming an attribute changes no file."""

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)
STORED_NAMES: dict[type, dict[str, str]] = {}
"""For each pytree class of ours that is saved, the stored name of each attribute that holds arrays."""


def stored(*names: str, **renamed: str) -> Callable[[Class], Class]:
    """Declare a pytree class's names in files: `names` are also its attributes, and `renamed` is attribute=name.

    The names are part of the file format. Saving fails for an attribute that has none.
    """

    def register(cls: Class) -> Class:
        STORED_NAMES[cls] = {name: name for name in names} | renamed
        return cls

    return register
