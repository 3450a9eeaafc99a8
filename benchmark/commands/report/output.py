"""A report's folder, in which only what an earlier report wrote is ever replaced."""

import hashlib
import re
import shutil
from pathlib import Path

from gpu_buffers.run import RunError
from gpu_buffers.run.store import folder

WRITTEN = ".report.json"


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def written_earlier(out: Path) -> set[str]:
    """Those of its files that are still as it left them."""
    if (out / WRITTEN).exists():
        known = folder.read_json(out / WRITTEN, ())
        return {
            path.name
            for path in out.iterdir()
            if path.name in known and path.is_file() and known[path.name] == digest(path)
        }
    # Version 0.1 kept no list, but its page has a fixed start and shows each figure.
    page = (out / "report.md").read_bytes() if (out / "report.md").is_file() else b""
    if not re.match(rb"# Report\s+Runs used: \d+\. Left out: ", page):
        return set()
    shown = [name.decode() for name in re.findall(rb"!\[(\w+)\]\(\1\.png\)", page)]
    return {
        "report.md",
        "runs.csv",
        "curves.csv",
        "statistics.csv",
        *(f"{n}.{kind}" for n in shown for kind in ("png", "pdf")),
    }


def publish(made: Path, out: Path) -> None:
    """Move a finished report into `out`, or change nothing there."""
    out.mkdir(parents=True, exist_ok=True)
    files, earlier = {path.name: digest(path) for path in sorted(made.iterdir())}, written_earlier(out)
    in_the_way = [name for name in files if name not in earlier and (out / name).exists()]
    if in_the_way := [name for name in in_the_way if not (out / name).is_file() or digest(out / name) != files[name]]:
        raise RunError(
            f"{out} has {', '.join(in_the_way)}, which no report wrote or which changed since. Nothing was replaced: "
            "move them away, or use another --out."
        )
    for name in earlier - files.keys():  # they would pass for this report's
        (out / name).unlink(missing_ok=True)
    for name in files:
        shutil.copyfile(made / name, out / name)
    folder.write_json(out / WRITTEN, files)
