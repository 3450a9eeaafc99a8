"""Writes results into the docs page and into the record behind it, leaving other suites' results alone."""

import json
import re
from pathlib import Path
from typing import Any


def markers(key: str) -> tuple[str, str]:
    """The comments between which a suite's tables go."""
    return f"<!-- results:{key} -->", f"<!-- /results:{key} -->"


def replace_block(page: str, key: str, content: str) -> str:
    """The page with `content` between the suite's markers. Raises `ValueError` unless it has them exactly once."""
    opening, closing = markers(key)
    block = re.compile(f"{re.escape(opening)}.*?{re.escape(closing)}", re.DOTALL)
    page, blocks = block.subn(lambda _: f"{opening}\n{content}\n{closing}", page)
    if blocks != 1:
        raise ValueError(f"it needs exactly one pair of lines {opening} and {closing}")
    return page


def with_place_for(page: str, key: str) -> str:
    """A suite's tables go at the end of a page that has others, until they are given another place."""
    if markers(key)[0] in page or "<!-- results:" not in page:
        return page
    return "\n".join([page.rstrip(), "", f"## {key}", "", *markers(key), ""])


def read_record(path: Path) -> dict[str, Any]:
    """The raw results by suite; none if the file does not exist yet."""
    record = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    return record


def update_record(path: Path, key: str, results: dict[str, Any]) -> None:
    """Replace one suite's raw results."""
    record = read_record(path) | {key: results}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def update_page(page: Path, key: str, content: str) -> None:
    """Replace one suite's tables."""
    page.write_text(
        replace_block(with_place_for(page.read_text(encoding="utf-8"), key), key, content), encoding="utf-8"
    )
