"""A classification or unlabelled dataset, as every reader delivers it."""

import hashlib
import zlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from halfstep.data.dataset import ImageSource
from halfstep.data.image_files import Size


@dataclass(frozen=True)
class ImageSplit:
    images: ImageSource
    sizes: NDArray[np.int64]  # (N, 2): width, height
    labels: NDArray[np.int64]  # (N,); zeros where there are no classes
    has_boxes = False

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class ImageDataset:
    description: str
    classes: list[str]  # empty for unlabelled images
    splits: dict[str, ImageSplit]  # some of train, val and test
    notes: list[str] = field(default_factory=list)

    @property
    def train(self) -> ImageSplit:
        return self.splits["train"]

    @property
    def val(self) -> ImageSplit:
        return self.splits["val"]

    def fingerprint(self) -> str:
        """Hash the images, their order and their labels, but not their location."""
        digest = hashlib.sha256()
        for split in (self.train, self.val):
            checksums = np.array([split.images.checksum(i) for i in range(len(split))], np.int64)
            digest.update(checksums.tobytes() + split.labels.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class ImageArray:
    pixels: NDArray[np.uint8]  # (N, H, W, 3), or (N, H, W) for grey

    def split(self, labels: NDArray[np.int64]) -> ImageSplit:
        return ImageSplit(self, np.tile(self.pixels.shape[2:0:-1], (len(labels), 1)), labels)

    def read(self, index: int, at_least: Size) -> Image.Image:
        return Image.fromarray(self.pixels[index]).convert("RGB")

    def checksum(self, index: int) -> int:
        return zlib.crc32(self.pixels[index].tobytes())

    def path(self, index: int) -> None:
        return None
