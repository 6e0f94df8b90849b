"""Reading a log from delimited text, as a script, a spreadsheet or a plant historian saves it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

from upswing.core.errors import StorageError
from upswing.core.spaces import Layout
from upswing.storage.log_columns import (
    LABELS,
    RawLog,
    check_columns,
    element_columns,
    listed,
    mask_columns,
    match_columns,
)

_DELIMITERS = ",;\t| "
_HEAD_LINES, _CHUNK_CELLS = 100, 500_000
_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "on": 1.0, "off": 0.0}
_TRUTHS |= {"wahr": 1.0, "falsch": 0.0, "vrai": 1.0, "faux": 0.0}
_EITHER_MARK = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_LAST_MARK = re.compile(r"[-+−]?[\d.,'’\s]*([.,])\d+(?:[eE][-+]?\d+)?")
_STARTS_AS_NUMBER = re.compile(r"""[-+–(<>$€£='"\s]*[.,]?\d(?!\.#)""")


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    found: dict[str, list[int]]


def read_csv(path: Path, observation: Layout, action: Layout, masked: bool) -> RawLog:
    """The log in a UTF-8 file. Its header is the first line that names the most of the wanted columns."""
    seen, done = element_columns(observation, "observation"), element_columns(action, "action")
    required, mask = [*observation.columns("observation"), *action.columns("action")], mask_columns(action) * masked
    try:
        with path.open(encoding="utf-8-sig") as file:
            header = _find_header(path, file, required, mask)
            notes = check_columns(path, header.names, header.found, required, mask)
            columns, lines, cell_notes = _read_body(path, file, header)
    except UnicodeDecodeError:
        raise StorageError(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None
    except (csv.Error, pd.errors.ParserError) as error:
        raise StorageError(f"{path} is not a table: {str(error).strip()}. Check its quotes and delimiters.") from None

    def block(names: list[str]) -> np.ndarray:
        return np.stack([columns.pop(name) for name in names], axis=1)

    return RawLog(
        {leaf: block(names) for leaf, names in seen.items()},
        {leaf: block(names) for leaf, names in done.items()},
        block(mask) if mask and mask[0] in columns else None,
        columns,
        lambda row: f"line {lines[row]}",
        notes + cell_notes,
    )


def _find_header(path: Path, file: TextIO, required: list[str], mask: list[str]) -> _Header:
    best, best_rank = None, (-1, 0)
    for line, text in enumerate(itertools.islice(file, _HEAD_LINES), 1):
        if "\0" in text:
            raise StorageError(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8'.")
        for delimiter in (delimiter for delimiter in _DELIMITERS if delimiter in text.strip()):
            # NumPy's savetxt writes the header as a comment.
            names = next(csv.reader([text.lstrip("#").strip(" \n")], delimiter=delimiter, skipinitialspace=True), [])
            found = match_columns(names, required + mask)
            rank = len(found.keys() & set(required)), len(found) + (delimiter != " ")
            if rank > best_rank and not text.lower().startswith("sep="):
                best, best_rank = _Header(line, delimiter, names, found), rank
        if best_rank[0] == len(required) and best and best.delimiter != " ":
            break
    if best is None:
        raise StorageError(f"{path} holds no table. It needs a header with the columns {listed(required)}.")
    return best


def _read_body(path: Path, file: TextIO, header: _Header) -> tuple[dict[str, np.ndarray], np.ndarray, list[str]]:
    """The wanted columns by name, the line of each row, and notes. Blank rows and a row of units are dropped."""
    positions = {name: found[0] for name, found in header.found.items()}
    numeric = [name for name in positions if name not in LABELS]
    decimal = _decimal_mark(path, file, header, [positions[name] for name in numeric])
    # A spare column catches rows that are too long, which an unquoted comma has shifted.
    width = max(map(len, [header.names, *itertools.islice(_rows(file, header), _HEAD_LINES)])) + 1
    _rewind(file, header.line)
    chunks = pd.read_csv(
        file, sep=header.delimiter, header=None, names=range(width), index_col=False, decimal=decimal,
        dtype={positions[name]: object for name in LABELS if name in positions}, skipinitialspace=True,
        skip_blank_lines=False, keep_default_na=False, na_values=[""],
        low_memory=False, chunksize=max(_CHUNK_CELLS // width, 100),
    )  # fmt: skip
    parts: dict[str, list[np.ndarray]] = {name: [] for name in positions}
    lines, notes, words, is_first = [], [], Counter[str](), True
    for chunk in chunks:
        chunk.index += header.line + 1
        chunk = chunk.dropna(how="all")
        if len(long := chunk.iloc[:, len(header.names) :].dropna(how="all")):
            raise StorageError(
                f"Line {long.index[0]} of {path} has more cells than the header's {len(header.names)}. "
                "Name every column, and put quotes around any number that holds the delimiter."
            )
        if is_first and len(chunk):
            is_first, cells = False, chunk.iloc[0][[positions[name] for name in numeric]].dropna().astype(str)
            if cells.nunique() > 1 and not any(_STARTS_AS_NUMBER.match(x) and x[-1].isdigit() for x in cells):
                notes.append(f"Line {chunk.index[0]} holds no numbers, and is skipped as a row of units.")
                chunk = chunk.iloc[1:]
        for name, position in positions.items():
            cells = chunk[position]
            parts[name].append(_labels(cells) if name in LABELS else _numbers(path, name, cells, decimal, words))
        lines.append(chunk.index.to_numpy())
    if not sum(map(len, lines)):
        raise StorageError(f"{path} has a header, but no rows under it.")
    if words:
        notes.append(f"Some cells hold text in place of a number: {listed([x for x, _ in words.most_common()], 5)}.")
    columns = {name: np.concatenate(parts.pop(name)) for name in positions}
    return columns, np.concatenate(lines), notes


def _rewind(file: TextIO, lines: int) -> None:
    file.seek(0)
    for _ in range(lines):
        file.readline()


def _rows(file: TextIO, header: _Header) -> Iterator[list[str]]:
    _rewind(file, header.line)
    return csv.reader(file, delimiter=header.delimiter, skipinitialspace=True)


def _decimal_mark(path: Path, file: TextIO, header: _Header, positions: list[int]) -> str:
    """The mark of the first number that can be read in only one way. 1,234 and 1.234 can be read in two."""
    doubtful = None
    for line, row in enumerate(_rows(file, header), header.line + 1):
        for cell in (row[at].strip() for at in positions if at < len(row) and ("," in row[at] or "." in row[at])):
            if _EITHER_MARK.fullmatch(cell):
                if "," in cell or header.delimiter == ";":
                    doubtful = doubtful or (line, cell)
            elif match := _LAST_MARK.fullmatch(cell):
                # A mark that comes twice separates thousands.
                return match[1] if cell.count(match[1]) == 1 else ".,".replace(match[1], "")
    if doubtful:
        raise StorageError(
            f"Line {doubtful[0]} of {path} holds {doubtful[1]}, and no number in the file shows whether that mark is "
            "for decimals or for thousands. Save it with four decimals, or with commas between cells and plain numbers."
        )
    return "."


def _labels(cells: pd.Series) -> np.ndarray:
    """Text with "" for an empty cell. Equal cells share one string, to save memory."""
    codes, values = pd.factorize(cells)
    return np.array([*(value.strip() for value in values), ""], object)[codes]


def _numbers(path: Path, name: str, cells: pd.Series, decimal: str, words: Counter[str]) -> np.ndarray:
    """A column as floats. A word such as "Bad" gives NaN and is added to `words`, but a garbled number is an error."""
    if cells.dtype.kind in "fiub":
        return cells.to_numpy(float)
    # One word makes pandas give a whole chunk as text, most of which is still plain numbers.
    texts = cells.to_numpy(object)
    if decimal == ",":
        texts = np.array("\0".join(map(str, texts)).replace(".", "_").replace(",", ".").split("\0"), object)
    numbers = np.array(pd.to_numeric(texts, errors="coerce"), float)
    rest = np.isnan(numbers)
    numbers[rest] = _spelled_numbers(path, name, cells[rest], decimal, words)
    return numbers


def _spelled_numbers(path: Path, name: str, cells: pd.Series, decimal: str, words: Counter[str]) -> np.ndarray:
    """The cells that are no plain numbers: truth values, words, and numbers with their thousands set apart."""
    group = rf"[{'.,'.replace(decimal, '')}'’\s]"
    number = re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d*)(?:[{decimal}]\d*)?(?<=[\d.,])(?:e[-+]?\d+)?")
    plain = str.maketrans({decimal: "."} | dict.fromkeys(".,".replace(decimal, "") + "'’ \xa0\u202f\u2009", ""))
    codes, values = pd.factorize(cells)
    parsed = np.full(len(values) + 1, np.nan)
    for index, value in enumerate(values.tolist()):
        text = str(value).strip().lower().replace("−", "-")
        if text in _TRUTHS:
            parsed[index] = _TRUTHS[text]
        elif not _STARTS_AS_NUMBER.match(text):
            words.update([str(value).strip()] if text else [])
        elif number.fullmatch(text):
            parsed[index] = float(text.translate(plain))
        else:
            # Leaving such rows out could take away every negative value, or every large one.
            raise StorageError(
                f"Line {cells.index[np.argmax(codes == index)]} of {path} holds {value!r:.40} for {name}. Write plain "
                f"numbers in the env's units, with the decimal mark '{decimal}' throughout."
            )
    return parsed[codes]
