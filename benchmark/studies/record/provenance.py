"""Which version and machine made the runs of a table."""

from collections.abc import Mapping
from typing import Any

from ...commands.report.tables import table

Settings = Mapping[str, list[dict[str, Any]]]


def version_of(runs: list[dict[str, Any]]) -> str:
    return ", ".join(dict.fromkeys(run["version"].rpartition(".")[0] for run in runs))


def with_versions(rows: list[dict[str, str]], settings: Settings) -> str:
    """A table with a row for each setting, and no empty column. It has one of versions if they differ."""
    if len(set(versions := [version_of(runs) for runs in settings.values()])) > 1:
        rows = [row | {"Version": version} for row, version in zip(rows, versions, strict=True)]
    head = [title for title in rows[0] if any(row[title] for row in rows)]
    return table(head, [[row[title] for title in head] for row in rows])


def provenance(settings: Settings) -> str:
    lines = (f"Version {version_of([run])}: {run['machine']}." for runs in settings.values() for run in runs)
    return " ".join(dict.fromkeys(lines))
