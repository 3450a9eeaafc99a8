"""A report's folder, in which only what an earlier report wrote is ever replaced."""

import shutil
from pathlib import Path

from gpu_buffers.run import RunError
from gpu_buffers.run.store import folder

from ..files import digest

WRITTEN = ".report.json"


def written_earlier(out: Path) -> set[str]:
    """Those of its files that are still as it left them."""
    known = folder.read_json(out / WRITTEN, ()) if (out / WRITTEN).exists() else {}
    return {path.name for path in out.iterdir() if known.get(path.name) and known[path.name] == digest(path)}


def publish(made: Path, out: Path) -> None:
    """Move a finished report into `out`, or change nothing there."""
    out.mkdir(parents=True, exist_ok=True)
    files, earlier = {path.name: digest(path) for path in sorted(made.iterdir())}, written_earlier(out)
    in_the_way = [name for name in files if name not in earlier and (out / name).exists()]
    if in_the_way := [name for name in in_the_way if digest(out / name) != files[name]]:
        raise RunError(
            f"{out} has {', '.join(in_the_way)}, which no report wrote or which changed since. Nothing was replaced: "
            "move them away, or use another --out."
        )
    for name in earlier - files.keys():  # they would pass for this report's
        (out / name).unlink(missing_ok=True)
    for name in files:
        shutil.copyfile(made / name, out / name)
    folder.write_json(out / WRITTEN, files)
