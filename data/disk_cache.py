"""Decoded images in one file, which every worker and process maps, and so shares."""

import hashlib
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from halfstep.data.canvas import Pixels
from halfstep.errors import InputError, first_line
from halfstep.files import atomic_write, cache_folder

log = logging.getLogger(__name__)


class MappedFile:
    """A file's bytes. A worker that is not forked maps it again, instead of getting a copy."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._bytes = np.asarray(np.memmap(file, np.uint8, "r"))

    def __getitem__(self, span: slice) -> NDArray[np.uint8]:
        # A writable mapping would count against the memory limit, but torch wants a writable array.
        return self._bytes[span].copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFile, (self._file,)


def images_folder() -> Path:
    return cache_folder() / "images"


def map_images(identity: bytes, images: Iterable[Pixels], total_bytes: int) -> MappedFile:
    """Map the file for `identity`. `images` are read only if it has yet to be written."""
    file = images_folder() / f"{hashlib.sha256(identity).hexdigest()[:32]}.rgb"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):  # One process writes, and the rest wait.
            if not (file.exists() and file.stat().st_size == total_bytes):
                _write(file, images, total_bytes)
        return MappedFile(file)
    except OSError as error:
        raise InputError(
            f"data.cache=disk: cannot keep {total_bytes / 2**20:,.0f} MiB in {file.parent} "
            f"({first_line(error)}). Delete old files there, set XDG_CACHE_HOME to a folder with "
            "room, or use data.cache=false."
        ) from None


def _write(file: Path, images: Iterable[Pixels], total_bytes: int) -> None:
    with atomic_write(file) as partial, partial.open("wb") as target:
        if (free := shutil.disk_usage(file.parent).free) < total_bytes:
            raise OSError(f"only {free / 2**20:,.0f} MiB are free")
        log.info(f"Writing {total_bytes / 2**20:,.0f} MiB of resized images to {file}")
        for image in images:
            target.write(image.tobytes())
