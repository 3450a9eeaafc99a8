"""A log from a CSV file, as programs and spreadsheets write one."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..errors import EnvError
from ..text_files import read_text
from .table import FLAGS, Table, meaning_of, meanings_of

MOST_TITLE_ROWS = 50
TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0", "": "0"}


def rows_in(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """With their line numbers, but for empty ones."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))


def find_header(text: str) -> tuple[str, list[str], Iterator[tuple[int, list[str]]]]:
    """The separator, the first row with a reward and an action under it, and the rows below that."""
    for separator in ",;\t|":
        for _, cells in itertools.islice(rows := rows_in(text, separator), MOST_TITLE_ROWS):
            cells[0] = cells[0].removeprefix("# ")  # as numpy.savetxt begins a header
            if {"reward", "action"} <= {meaning[0] for meaning in map(meaning_of, cells) if meaning}:
                return separator, [cell.strip() for cell in cells], rows
    raise EnvError("no row has the headings of a log, such as obs_0, obs_1, action, reward, terminated, truncated.")


def read_csv(path: Path) -> Table:
    text = read_text(path, 'Save it as CSV in UTF-8, which Excel calls "CSV UTF-8"')
    try:
        separator, header, rows = find_header(text)
        places = meanings_of(path, header)
        body = [(line, cells) for line, cells in rows if not (cells[0].startswith("#") and len(cells) == 1)]
    except (EnvError, csv.Error) as error:
        raise EnvError(f"{path}: {error}") from None
    body = [
        (line, cells) for line, cells in body if cells[0].strip() != header[0] or list(map(str.strip, cells)) != header
    ]
    table = Table(str(path), {}, np.array([line for line, _ in body]), headings=header)
    if not body:
        raise table.error("there is no row under the header.")
    if (long := np.array([any(map(str.strip, cells[len(header) :])) for _, cells in body])).any():
        raise table.error("it has more cells than the header. Quote any cell that holds the separator.", long)
    if (short := np.array([len(cells) <= max(places.values()) for _, cells in body])).any():
        raise table.error("it has fewer cells than the header.", short)
    texts = {meaning: [cells[place].strip() for _, cells in body] for meaning, place in places.items()}
    numeric = [cells for (kind, _), cells in texts.items() if kind not in ("episode", "time")]
    has_commas = any(re.search(r"\d,\d", " ".join(cells)) for cells in numeric)
    taken = [cells for (kind, _), cells in texts.items() if kind in ("action", "reward")]
    table.columns["only_seen", ""] = only_seen = np.array([not any(cells) for cells in zip(*taken, strict=True)])
    for cells, row in itertools.product(taken, np.flatnonzero(only_seen)):
        cells[row] = cells[only_seen.argmin()]  # any that is valid, since the row is no step
    for (kind, name), cells in texts.items():
        if kind in ("episode", "time"):
            labels = (unicodedata.normalize("NFKC", cell).casefold().rstrip(".") for cell in cells)
            table.columns[kind, name] = np.array(list(labels) if kind == "episode" else cells)
            continue
        if kind in FLAGS or cells[0].casefold() in ("true", "false"):
            cells = [TRUTHS.get(cell.casefold(), cell) if cell or kind in FLAGS else cell for cell in cells]
        table.columns[kind, name] = numbers_in(table, header[places[kind, name]], cells, has_commas)
    if has_commas or separator == ";":
        require_no_thousands(table, numeric, "," if has_commas else ".")
    return table


def numbers_in(table: Table, heading: str, cells: list[str], has_commas: bool) -> np.ndarray:
    """A file has one decimal mark, so with commas a point is refused."""
    marks = str.maketrans({"−": "-", "_": "?"} | ({",": ".", ".": "?"} if has_commas else {}))
    plain = "\0".join(cells).translate(marks).split("\0")
    try:
        return np.array(plain, np.float64)
    except ValueError:
        faulty = np.array([not is_number(cell) for cell in plain])
    remedy = " Write numbers with one kind of decimal mark, and no thousands separators." * has_commas
    raise table.error(f"{heading} is {cells[faulty.argmax()]!r}, which is no number.{remedy}", faulty)


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def require_no_thousands(table: Table, columns: list[list[str]], mark: str) -> None:
    """1,250 may be either, unless some other number shows that the mark is a decimal one."""
    marked = ((row, cell) for cells in columns for row, cell in enumerate(cells) if mark in cell)
    first = None
    for row, cell in marked:
        whole, _, fraction = cell.lstrip("+-−").partition(mark)
        if len(fraction) != 3 or not 0 < len(whole) <= 3 or whole.startswith("0"):
            return
        first = first or (row, cell)
    if first:
        cause = (
            f"in {first[1]}, the {mark!r} may mark decimals or thousands. Leave out thousands separators, or add a 0."
        )
        raise table.error(cause, np.arange(len(table.rows)) == first[0])
