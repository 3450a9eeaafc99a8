"""A log from an NPZ file or a Minari dataset, and recorded episodes as such a dataset."""

import os
import re
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import EnvError, import_extra
from ..interface.spaces.parts import lay_out, leaves
from .table import Table, meanings_of, plain

MINARI_ID = re.compile(r"[-\w/]+-v\d+")
IN_INFOS = {"action_mask": "action_mask", "state": "critic_state"}


def read_npz(path: Path) -> Table:
    try:
        with np.load(path) as file:
            arrays = {meaning: file[file.files[place]] for meaning, place in meanings_of(path, file.files).items()}
            headings = file.files
    except EnvError as error:
        raise EnvError(f"{path}: {error}") from None
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise EnvError(f"{path} is no NPZ file of numbers ({error}).") from None
    count = len(np.atleast_1d(arrays.get(("reward", ""), ())))
    arrays = {meaning: values for meaning, values in arrays.items() if values.ndim or meaning[0] != "time"}
    table = Table(str(path), arrays, np.arange(count), "index", headings=headings)
    for (kind, _), values in arrays.items() if count else ():
        if values.shape[:1] != (count,) or (values.dtype.kind not in "fiub" and kind not in ("episode", "time")):
            raise table.error(
                f"{kind} is {values.dtype} of shape {values.shape}: give it numbers for each of the {count:,} rewards."
            )
    return table


def minari_library() -> Any:
    import_extra("h5py", "'minari[hdf5]'", "A Minari dataset")
    return import_extra("minari", "'minari[hdf5]'", "A Minari dataset")


def read_minari(source: str) -> Table:
    """From its folder, or by the id of one that has been downloaded."""
    minari, path = minari_library(), Path(source).expanduser()
    try:
        place = (path / "data" if (path / "data").is_dir() else path).absolute()
        dataset = minari.MinariDataset(place) if path.is_dir() else minari.load_dataset(source)
        episodes = [columns_of(dataset, episode) for episode in dataset.iterate_episodes()]
    except (OSError, ValueError, KeyError) as error:
        raise EnvError(f"Minari cannot read {source}: {error}") from None
    if not episodes:
        raise EnvError(f"{source} has no episodes.")
    columns = {name: np.concatenate([each[name] for each in episodes]) for name in episodes[0]}
    steps = np.arange(len(columns["reward", ""]))
    return Table(source, columns, steps, "step", (dataset.observation_space, dataset.action_space))


def columns_of(dataset: Any, episode: Any) -> dict[tuple[str, str], np.ndarray]:
    columns = {("reward", ""): episode.rewards, ("episode", ""): np.full(len(episode), episode.id)}
    columns |= {("terminated", ""): episode.terminations, ("truncated", ""): episode.truncations}
    for part in lay_out(dict(leaves(dataset.action_space)), lambda space: 0):
        columns["action", plain(part.name)] = part.pick(episode.actions)
    parts = lay_out(dict(leaves(dataset.observation_space)), lambda space: 0)
    seen = {("obs", plain(part.name)): part.pick(episode.observations) for part in parts}
    seen |= {(kind, ""): episode.infos[name] for name, kind in IN_INFOS.items() if name in (episode.infos or {})}
    for (kind, name), values in seen.items():
        columns |= {(kind, name): values[:-1], (f"next_{kind}", name): values[1:]}
    return {name: np.asarray(values) for name, values in columns.items()}


def require_new(folder: Path) -> None:
    minari_library()
    if os.path.lexists(folder):
        raise EnvError(f"{folder} exists, and was left as it is: name a new folder for the dataset.")


def write_minari(folder: Path, episodes: Sequence[Mapping[str, Any]], spaces: Sequence[Any], **about: str) -> None:
    """`episodes` are a `Recording`'s. The folder appears only once it is whole."""
    minari = minari_library()
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    name = re.sub(r"[^-\w]", "_", folder.name)
    buffers = [
        EpisodeBuffer(
            **{"observations": each["obs"], "actions": each["action"], "rewards": each["reward"]},
            **{"terminations": each["terminated"], "truncations": each["truncated"]},
            infos={name: each[name] for name in IN_INFOS if name in each},
        )
        for each in episodes
    ]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (made := Path(scratch, "dataset").absolute()).mkdir()
            storage = MinariStorage.new(made / "data", *spaces, jpeg_encoding=False)
            dataset_id = name if MINARI_ID.fullmatch(name) else f"{name}-v0"
            storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__, **about})
            storage.update_episodes(buffers)
            made.rename(folder)
    except OSError as error:
        raise EnvError(f"Cannot write {folder}: {error.strerror or error}.") from None
