"""A detection dataset as every reader delivers it."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from halfstep.data.image_files import Size, read_image

# An object's kind. A difficult one is trained on and a crowd is not; scoring ignores both.
NORMAL, DIFFICULT, CROWD = range(3)


class Objects(NamedTuple):
    """The K objects of one image, or of many."""

    boxes: NDArray[np.float32]  # (K, 4): x0, y0, x1, y1 in pixels
    labels: NDArray[np.int64]  # (K,): indices into the dataset's classes
    kinds: NDArray[np.uint8]  # (K,)

    def select(self, rows: slice | NDArray[np.bool_] | NDArray[np.int64]) -> "Objects":
        return Objects(self.boxes[rows], self.labels[rows], self.kinds[rows])


class ImageSource(Protocol):
    def read(self, index: int, at_least: Size) -> Image.Image:
        """The RGB image, at its own size or reduced to no less than `at_least`."""

    def checksum(self, index: int) -> int: ...

    def path(self, index: int) -> Path | None:
        """Return the image's file, or None for a generated or in-memory image."""


@dataclass(frozen=True)
class ImageFiles:
    paths: NDArray[np.bytes_]  # as the system encodes them
    checksums: NDArray[np.int64]

    @classmethod
    def of(cls, paths: Sequence[str], checksums: Sequence[int]) -> Self:
        return cls(
            np.array([os.fsencode(path) for path in paths], np.bytes_),
            np.array(checksums, np.int64),
        )

    def read(self, index: int, at_least: Size) -> Image.Image:
        # Path() interns its name, which would make each worker copy the table of interned strings.
        return read_image(os.fsdecode(self.paths[index]), at_least)

    def checksum(self, index: int) -> int:
        return int(self.checksums[index])

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self.paths[index]))


@dataclass(frozen=True)
class Split:
    """N images and their objects, in flat arrays that forked workers share without copying."""

    images: ImageSource
    sizes: NDArray[np.int64]  # (N, 2): width, height
    all_objects: Objects
    offsets: NDArray[np.int64]  # (N + 1,): where each image's objects start
    has_boxes = True

    @classmethod
    def gather(cls, images: ImageSource, sizes: Sequence[Size], objects: Sequence[Objects]) -> Self:
        joined = Objects(*(np.concatenate(column) for column in zip(*objects, strict=True)))
        offsets = np.cumsum([0, *(len(each.labels) for each in objects)])
        return cls(images, np.array(sizes, dtype=np.int64), joined, offsets)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def labels(self) -> NDArray[np.int64]:
        return self.all_objects.labels

    def objects(self, index: int) -> Objects:
        return self.all_objects.select(slice(self.offsets[index], self.offsets[index + 1]))

    def targets(self, index: int) -> Objects:
        """Return the objects to train on, which excludes crowds."""
        objects = self.objects(index)
        return objects.select(objects.kinds != CROWD)


@dataclass(frozen=True)
class DetectionDataset:
    description: str
    classes: list[str]
    splits: dict[str, Split]  # some of train, val and test
    notes: list[str] = field(default_factory=list)  # what the reader chose or left out

    @property
    def train(self) -> Split:
        return self.splits["train"]

    @property
    def val(self) -> Split:
        return self.splits["val"]

    def fingerprint(self) -> str:
        """Hash the images, their order and their objects, but not their location."""
        digest = hashlib.sha256()
        for split in (self.train, self.val):
            checksums = np.array([split.images.checksum(i) for i in range(len(split))], np.int64)
            for array in (checksums, split.sizes, split.offsets, *split.all_objects):
                digest.update(array.tobytes())
        return digest.hexdigest()
