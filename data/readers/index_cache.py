"""Keeping a large dataset's checked index between runs, outside the dataset."""

import hashlib
import json
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from halfstep import __version__
from halfstep.data.dataset import DetectionDataset, ImageFiles, Objects, Split
from halfstep.data.readers.file_index import stamp
from halfstep.errors import InputError
from halfstep.files import atomic_write, cache_folder

MIN_IMAGES = 1_000  # Fewer are read in a moment.


def load_cached(key: object) -> DetectionDataset | None:
    """Return the cached dataset, or None if any file that it was read from has changed."""
    with (
        suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, InputError),
        np.load(_file(key), allow_pickle=False) as saved,
    ):
        header = json.loads(saved["header"].item())
        if all(stamp(source) == expected for source, expected in header["stamps"].items()):
            splits = {}
            for name in header["splits"]:
                paths, checksums, sizes, offsets, *objects = (
                    saved[f"{name}{at}"] for at in range(7)
                )
                splits[name] = Split(
                    ImageFiles(paths, checksums), sizes, Objects(*objects), offsets
                )
            return DetectionDataset(
                header["description"], header["classes"], splits, header["notes"]
            )
    return None


def save_cached(key: object, dataset: DetectionDataset, stamps: dict[str, str]) -> None:
    if sum(map(len, dataset.splits.values())) < MIN_IMAGES:
        return
    header = vars(dataset) | {"splits": list(dataset.splits), "stamps": stamps}
    arrays: dict[str, Any] = {"header": np.array(json.dumps(header))}
    for name, split in dataset.splits.items():
        assert isinstance(split.images, ImageFiles)
        columns = (split.images.paths, split.images.checksums, split.sizes, split.offsets)
        arrays |= {f"{name}{at}": each for at, each in enumerate((*columns, *split.all_objects))}
    with suppress(OSError):  # A cache that cannot be written only costs time.
        _file(key).parent.mkdir(parents=True, exist_ok=True)
        with (
            atomic_write(_file(key), suffix=f".{os.getpid()}") as partial,
            partial.open("wb") as file,
        ):
            np.savez(file, **arrays)


def _file(key: object) -> Path:
    name = hashlib.sha256(ascii((__version__, key)).encode()).hexdigest()[:32]
    return cache_folder() / "indexes" / f"{name}.npz"
