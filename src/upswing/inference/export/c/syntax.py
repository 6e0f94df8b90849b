"""Python's names, numbers and text as C's identifiers, literals and comments."""

import json
import re
import textwrap
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import ArrayLike

MARK = "/* Written by upswing export, which replaces this file when it is run again. */"
"""The first line of every file, by which a later export knows that it may overwrite it."""

WIDTH = 116
SIZES = {"char": 1, "short": 2, "int": 4, "long": 8, "float": 4, "double": 8}

# The keywords of C and C++, and the macros without arguments that compilers and the usual standard headers define.
_RESERVED = re.compile(
    "alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|char(8|16|32)_t|class|co_await|"
    "co_return|co_yield|compl|concept|const|const_cast|consteval|constexpr|constinit|continue|decltype|default|delete|"
    "do|double|dynamic_cast|else|enum|explicit|export|extern|false|float|for|friend|goto|if|inline|int|long|mutable|"
    "namespace|new|noexcept|not|not_eq|nullptr|operator|or|or_eq|private|protected|public|register|reinterpret_cast|"
    "requires|restrict|return|short|signed|sizeof|static|static_assert|static_cast|struct|switch|template|this|"
    "thread_local|throw|true|try|typedef|typeid|typename|typeof|typeof_unqual|union|unsigned|using|virtual|void|"
    "volatile|wchar_t|while|xor|xor_eq|"
    "complex|errno|i386|linux|math_errhandling|noreturn|signgam|stderr|stdin|stdout|unix|"
    "BUFSIZ|DOMAIN|EOF|HUGE|INFINITY|MAXFLOAT|NAN|NULL|OVERFLOW|PLOSS|SING|TLOSS|UNDERFLOW|"
    r"(FP|HUGE|MATH|FLT|DBL)_[A-Z0-9_]+|M_(E|LOG\w+|LN\w+|\w*PI\w*|SQRT\w+)"
)


def identifier(name: str) -> str:
    """`name` with an underscore for each character that C does not allow, and changed further only if it must be."""
    word = re.sub(r"\W", "_", name, flags=re.ASCII)
    if re.match("_[A-Z_]", word):
        return f"x{word}"
    if not word or word[0].isdigit():
        return f"_{word}"
    return f"{word}_" if _RESERVED.fullmatch(word) else word


def identifiers(names: Collection[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """A different identifier for each name. A name that already is one keeps it, and a clash gets a number."""
    used, found = set(taken), {}
    for name in sorted(names, key=lambda name: identifier(name) != name):
        word, count = identifier(name), 1
        while word in used:
            count += 1
            word = f"{identifier(name)}_{count}"
        used.add(word)
        found[name] = word
    return found


def quoted(text: str) -> str:
    """A user's text in quotes, escaped so that it cannot end a comment or form a trigraph."""
    return json.dumps(text).replace("*", r"\u002a").replace("?", r"\u003f")


def comment(*paragraphs: str) -> str:
    """A block comment. A paragraph that starts with a dash hangs."""
    lines: list[str] = []
    for text in paragraphs:
        hanging = "  " * text.startswith("- ")
        lines += [""] * bool(lines and not hanging)
        lines += textwrap.wrap(text, WIDTH - 3, subsequent_indent=hanging, break_on_hyphens=False)
    if len(lines) == 1:
        return f"/* {lines[0]} */"
    return "\n".join(["/*", *(f" * {line}".rstrip() for line in lines), " */"])


def size_of(c_type: str) -> int:
    return SIZES[c_type.split()[-1]]


def literals(values: ArrayLike, c_type: str) -> list[str]:
    """Each value with the fewest digits that a compiler reads back as exactly that value."""
    flat = np.ravel(values)
    if c_type == "float":
        return [f"{value!s}f" for value in flat.astype(np.float32)]
    if c_type == "double":
        return [repr(float(value)) for value in flat]
    return [f"{int(value)}{'u' * c_type.startswith('unsigned')}" for value in flat]


def literal(value: ArrayLike, c_type: str = "float") -> str:
    return literals(value, c_type)[0]


def wrapped(text: str, indent: int) -> str:
    margin = " " * indent
    return textwrap.fill(text, WIDTH, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)


def function(about: str, signature: str, body: Iterable[str]) -> str:
    return "\n".join([*([comment(about)] if about else []), signature, "{", indented(body), "}"])


def indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def loop(count: int | str, *body: str, index: str = "i") -> str:
    return f"for (int {index} = 0; {index} < {count}; {index}++) {{\n{indented(body)}\n}}"


def plus(start: int, index: str = "i") -> str:
    return f"{start} + {index}" if start else index


class Constants:
    """A file's constant arrays, and the bytes of flash that they take."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.bytes = 0

    def add(self, name: str, about: str, values: ArrayLike, c_type: str = "float") -> str:
        """Define a flat array, in which each row of a matrix starts a new line. Returns its name."""
        rows = np.atleast_2d(values)
        lines = [wrapped(", ".join(literals(row, c_type)) + ",", 4) for row in rows]
        size = " * ".join(map(str, np.shape(values)))
        self.definitions.append("\n".join([comment(about), f"static const {c_type} {name}[{size}] = {{", *lines, "};"]))
        self.bytes += rows.size * size_of(c_type)
        return name
