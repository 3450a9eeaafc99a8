"""The regions of the epidemic economy: illustrative ones, or a user's from a spreadsheet's CSV."""

import csv
import difflib
import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import EnvError
from ...text_files import read_text
from .totals import PLAIN_TOTAL, SUMMARY, sum_among


class Column(NamedTuple):
    lowest: float
    highest: float
    illustrative: tuple[float, float]
    """The default regions spread over this range, and a file without the column gets its middle."""


COLUMNS = {
    "population": Column(1, 1e10, (5e5, 2e7)),
    "r0": Column(0, 20, (1.8, 3.2)),
    "fatality": Column(0, 0.3, (0.004, 0.012)),
    "infected": Column(0, 0.1, (0.0002, 0.002)),
    "job_loss": Column(0, 1, (0.2, 0.4)),
    "vaccination": Column(0, 0.1, (0.004, 0.008)),
    "life_years": Column(0, 1000, (10, 40)),
}
SHARES = ("fatality", "infected", "job_loss", "vaccination")
DEFAULT_COUNT = 51
MARK = "(region)"
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Regions:
    names: tuple[str, ...]
    values: dict[str, np.ndarray]
    """For each of `COLUMNS`, a number for each region."""


def illustrative_regions() -> Regions:
    """Multiples of irrational numbers fill each range evenly, and leave the columns unrelated."""
    spread = np.arange(1, DEFAULT_COUNT + 1) * np.sqrt([2, 3, 5, 7, 11, 13, 19])[:, None] % 1
    values = {
        name: np.interp(shares, (0, 1), column.illustrative)
        for (name, column), shares in zip(COLUMNS.items(), spread, strict=True)
    }
    values["population"] = values["population"].round()
    return Regions(tuple(f"Region {number + 1}" for number in range(DEFAULT_COUNT)), values)


def read_regions(path: object) -> Regions:
    if not isinstance(path, str | Path):
        raise EnvError(f"regions must be the name of a CSV file, not {path!r}.")
    if not (file := Path(path).expanduser()).exists():
        raise EnvError(f"Cannot read the regions in {path}: there is no such file.")
    text = read_text(file, 'Save the sheet as CSV in UTF-8, which Excel calls "CSV UTF-8"')
    try:
        return parse_regions(text)
    except (EnvError, csv.Error) as error:
        raise EnvError(f"Cannot read the regions in {path}: {error}.") from None


def parse_regions(text: str) -> Regions:
    header, rows = find_table(text)
    places = find_columns(header, rows)
    records: dict[str, tuple[int, dict[str, str]]] = {}
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise EnvError(f"line {line} has more cells than the header. Quote any cell that holds the separator")
        record = {name: cells[place] if place < len(cells) else "" for name, place in places.items()}
        if not (name := record.pop("name")):
            raise EnvError(f"line {line} has no name")
        if PLAIN_TOTAL.fullmatch(name):
            continue
        if SUMMARY.search(name) and not name.endswith(MARK):
            raise no_region(line, name, "is named like a summary of other rows")
        if records.setdefault(name.casefold(), (line, record | {"name": name}))[0] != line:
            raise EnvError(f"{name!r} is on line {records[name.casefold()][0]} and again on line {line}")
    if not records:
        raise EnvError("there is no region under the header")
    cells_in_order = [(line, n, cell) for line, record in records.values() for n, cell in record.items() if n != "name"]
    numbers = np.reshape(read_numbers(cells_in_order), (len(records), -1))
    given = dict(zip((name for name in places if name != "name"), numbers.T, strict=True))
    named = [(line, record["name"]) for line, record in records.values()]
    if (row := sum_among(given["population"].tolist())) is not None and not named[row][1].endswith(MARK):
        raise no_region(*named[row], "has the population of other rows together")
    defaults = {name: np.full(len(records), np.mean(column.illustrative)) for name, column in COLUMNS.items()}
    return Regions(tuple(record["name"] for _, record in records.values()), defaults | given)


def no_region(line: int, name: str, reason: str) -> EnvError:
    return EnvError(f"line {line}, {name!r}, {reason}. Delete the row, or if it is a region, end its name with {MARK}")


def find_table(text: str) -> tuple[list[str], list[Row]]:
    """The first row that has `name` and `population` under some separator, and the filled rows below it."""
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, [unicodedata.normalize("NFKC", cell).strip() for cell in row]) for row in reader]
        for index, (_, cells) in enumerate(rows):
            header = [re.sub(r"[\s-]+", "_", cell.casefold().strip("\ufeff")) for cell in cells]
            if {"name", "population"} <= set(header):
                return header, [row for row in rows[index + 1 :] if any(row[1]) and row[1] != cells]
    raise EnvError("no row has the headings `name` and `population`")


def find_columns(header: list[str], rows: list[Row]) -> dict[str, int]:
    """Any other column is refused if it may hold the numbers for one that would get its default."""
    places: dict[str, int] = {}
    for place, heading in enumerate(header):
        if heading in places:
            raise EnvError(f"there are two columns `{heading}`")
        if heading in ("name", *COLUMNS):
            places[heading] = place
    missing = [name for name in COLUMNS if name not in places]
    for place, heading in enumerate(header):
        if heading in places or heading.startswith("#") or not missing:
            continue
        if near := difflib.get_close_matches(heading, missing, n=1, cutoff=0.7) or [n for n in missing if n in heading]:
            raise EnvError(f"there is no column `{heading}`. Name it `{near[0]}`, or remove it")
        cells = [cells[place] for _, cells in rows if place < len(cells)]
        counts_rows = not place and any(cells == [str(n + first) for n in range(len(cells))] for first in (0, 1))
        if re.search(r"\d", "".join(cells)) and not counts_rows:
            called = f"`{heading}`" if heading else "with no heading"
            raise EnvError(
                f"column {place + 1}, {called}, has numbers that would not be used. "
                f"Name it as one of {', '.join(missing)}, or begin its heading with # to leave it out"
            )
    return places


def read_numbers(cells: list[tuple[int, str, str]]) -> list[float]:
    """The whole file has one decimal mark. Both are tried, and two different readings are refused."""
    readings: list[list[float]] = []
    failures: list[tuple[int, str]] = []
    for decimal, thousands in (".,", ",."):
        numbers = [read_number(cell, name, decimal, thousands) for _, name, cell in cells]
        if None not in numbers:
            readings.append([number for number in numbers if number is not None])
            continue
        (line, name, cell), column = cells[numbers.index(None)], COLUMNS[cells[numbers.index(None)][1]]
        wanted = f"a{' whole' * (name == 'population')} number from {column.lowest:g} to {column.highest:g}"
        hint = ", or a percentage with its % sign" * (name in SHARES)
        failures.append((numbers.count(None), f"on line {line}, {name} is {cell!r}, and must be {wanted}{hint}"))
    if not readings:
        raise EnvError(min(failures, key=lambda failure: failure[0])[1])
    for (line, name, cell), one, other in zip(cells, readings[0], readings[-1], strict=True):
        if one != other:
            raise EnvError(
                f"on line {line}, {name} {cell!r} may be {one:g} or {other:g}. Leave out thousands separators, "
                "and give decimals more or fewer than three places"
            )
    return readings[0]


def read_number(cell: str, name: str, decimal: str, thousands: str) -> float | None:
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{2,3}})*[{thousands} '’]\d{{3}}|\d*"
    found = re.fullmatch(rf"\+?({whole})(?:[{decimal}](\d*))?([eE][+-]?\d+)? ?(%?)", cell, re.ASCII)
    if not found or not (found[1] or found[2]) or (found[4] and name not in SHARES):
        return None
    digits = re.sub(r"\D", "", found[1])
    number = float(f"{digits}.{found[2] or 0}{found[3] or ''}") / (100 if found[4] else 1)
    fits = COLUMNS[name].lowest <= number <= COLUMNS[name].highest and (name != "population" or number.is_integer())
    return number if fits else None
