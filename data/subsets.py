"""Making a split from chosen images of other splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from halfstep.data.dataset import ImageSource, ImageSplit, Split
from halfstep.data.image_files import Size


@dataclass(frozen=True)
class _GatheredImages:
    sources: list[ImageSource]
    rows: NDArray[np.int64]  # (N, 2): each image's source, and its index there

    def read(self, index: int, at_least: Size) -> Image.Image:
        source, at = self._find(index)
        return source.read(at, at_least)

    def checksum(self, index: int) -> int:
        source, at = self._find(index)
        return source.checksum(at)

    def path(self, index: int) -> Path | None:
        source, at = self._find(index)
        return source.path(at)

    def _find(self, index: int) -> tuple[ImageSource, int]:
        source, at = self.rows[index].tolist()
        return self.sources[source], at


def gather(*parts: tuple[Any, Sequence[int]]) -> Any:
    """Each part is a `Split` or an `ImageSplit`, with the indices to take from it."""
    rows = [(number, at) for number, (_, indices) in enumerate(parts) for at in indices]
    splits = [split for split, _ in parts]
    images = _GatheredImages([split.images for split in splits], np.array(rows, np.int64))
    sizes = np.concatenate([split.sizes[list(indices)] for split, indices in parts])
    if splits[0].has_boxes:
        gathered = Split.gather(images, sizes.tolist(), [splits[n].objects(at) for n, at in rows])
        areas = [np.split(split.object_areas(), split.offsets[1:-1]) for split in splits]
        return replace(gathered, stated_areas=np.concatenate([areas[n][at] for n, at in rows]))
    labels = np.concatenate([split.labels[list(indices)] for split, indices in parts])
    return ImageSplit(images, sizes, labels)


def join(splits: Sequence[Any]) -> Any:
    """All their images. A file that several splits list is taken once."""
    return gather(*without_repeats(splits))


def without_repeats(splits: Sequence[Any]) -> list[tuple[Any, list[int]]]:
    """Each split, with the indices of the images that no earlier one lists."""
    seen: set[Path | None] = set()
    parts = []
    for split in splits:
        paths = [split.images.path(at) for at in range(len(split))]
        parts.append((split, [at for at, path in enumerate(paths) if path not in seen]))
        seen.update(filter(None, paths))
    return parts
