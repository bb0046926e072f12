"""A detection dataset as every reader delivers it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from halfstep.data.image_files import Size, checksum, read_image


class Objects(NamedTuple):
    """The K objects of one image."""

    boxes: NDArray[np.float32]  # (K, 4): x0, y0, x1, y1 in pixels
    labels: NDArray[np.int64]  # (K,): places in the dataset's classes
    difficult: NDArray[np.bool_]  # (K,): trained on, but ignored in scoring


class ImageSource(Protocol):
    def read(self, index: int, at_least: Size) -> Image.Image:
        """The RGB image, at its own size or reduced to no less than `at_least`."""

    def checksum(self, index: int) -> int: ...

    def path(self, index: int) -> Path | None:
        """None for an image that is no file."""


class ImageFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = np.array([str(path) for path in paths])

    def read(self, index: int, at_least: Size) -> Image.Image:
        return read_image(self.path(index), at_least)

    def checksum(self, index: int) -> int:
        return checksum(self.path(index))

    def path(self, index: int) -> Path:
        return Path(self._paths[index])


@dataclass(frozen=True)
class Split:
    """N images and their objects, in flat arrays: forked workers copy Python objects they read."""

    images: ImageSource
    sizes: NDArray[np.int64]  # (N, 2): width, height
    all_objects: Objects
    offsets: NDArray[np.int64]  # (N + 1,): where each image's objects start

    @classmethod
    def gather(cls, images: ImageSource, sizes: Sequence[Size], objects: Sequence[Objects]) -> Self:
        joined = Objects(*(np.concatenate(column) for column in zip(*objects, strict=True)))
        offsets = np.cumsum([0, *(len(each.labels) for each in objects)])
        return cls(images, np.array(sizes, dtype=np.int64), joined, offsets)

    def __len__(self) -> int:
        return len(self.sizes)

    def objects(self, index: int) -> Objects:
        rows = slice(self.offsets[index], self.offsets[index + 1])
        boxes, labels, difficult = self.all_objects
        return Objects(boxes[rows], labels[rows], difficult[rows])


@dataclass(frozen=True)
class DetectionDataset:
    description: str
    classes: list[str]
    train: Split
    val: Split
    notes: list[str] = field(default_factory=list)  # what the reader chose or left out

    def fingerprint(self) -> str:
        """Changes with the images, their order and their objects, but not with their location."""
        digest = hashlib.sha256()
        for split in (self.train, self.val):
            checksums = np.array([split.images.checksum(i) for i in range(len(split))], np.int64)
            for array in (checksums, split.sizes, split.offsets, *split.all_objects):
                digest.update(array.tobytes())
        return digest.hexdigest()
