"""Keeping a large dataset's checked index between runs, outside the dataset."""

import gc
import hashlib
import json
import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from halfstep import __version__
from halfstep.data.dataset import ImageFiles, ImageSplit, Objects, Split, SplitDataset, SplitT
from halfstep.data.readers.file_index import FileIndex, stamp
from halfstep.errors import InputError
from halfstep.files import atomic_write, cache_folder

MIN_IMAGES = 1_000  # Fewer are read in a moment.


def read_cached(
    key: object, index: FileIndex, read: Callable[[], SplitDataset[SplitT]]
) -> SplitDataset[SplitT]:
    """Return the dataset cached under `key`, or else `read` it, which fills `index`."""
    if cached := _load(key):
        return cached
    was_collecting = gc.isenabled()
    gc.disable()  # The collector would keep scanning millions of small, live tuples.
    try:
        dataset = read()
    finally:
        if was_collecting:
            gc.enable()
    if sum(map(len, dataset.splits.values())) >= MIN_IMAGES:
        _save(key, dataset, index.stamps)
    return dataset


def _load(key: object) -> SplitDataset[Any] | None:
    """Return None if any file that the dataset was read from has changed."""
    with (
        suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, InputError),
        np.load(_file(key), allow_pickle=False) as saved,
    ):
        header = json.loads(saved["header"].item())
        if all(stamp(source) == expected for source, expected in header.pop("stamps").items()):
            splits = {name: _to_split(saved, name) for name in header.pop("splits")}
            return SplitDataset(**header, splits=splits)
    return None


def _to_split(saved: Any, name: str) -> Split | ImageSplit:
    columns = {key.partition(".")[2]: saved[key] for key in saved if key.startswith(f"{name}.")}
    images = ImageFiles(columns["paths"], columns["checksums"], columns.get("levels"))
    if "boxes" not in columns:
        return ImageSplit(images, columns["sizes"], columns["labels"])
    objects = Objects(*(columns[field] for field in Objects._fields))
    return Split(images, columns["sizes"], objects, columns["offsets"], columns.get("stated_areas"))


def _save(key: object, dataset: SplitDataset[Any], stamps: dict[str, str]) -> None:
    header = vars(dataset) | {"splits": list(dataset.splits), "stamps": stamps}
    arrays: dict[str, Any] = {"header": np.array(json.dumps(header).encode())}
    for name, split in dataset.splits.items():
        columns = vars(cast(ImageFiles, split.images)) | vars(split)
        columns |= split.all_objects._asdict() if split.has_boxes else {}
        arrays |= {f"{name}.{k}": v for k, v in columns.items() if isinstance(v, np.ndarray)}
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
