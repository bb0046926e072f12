"""A user's map-style dataset of `(image, label)` or `(image, target)`, for the built-in models."""

import operator
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from halfstep.data.dataset import CROWD, DIFFICULT, ImageSplit, Objects, Split
from halfstep.data.image_files import Size, is_deep, upright_rgb
from halfstep.data.loader import load_batches
from halfstep.data.seeding import Seeder
from halfstep.errors import InputError

NO_LABEL = -1
_MAX_OVERSHOOT = 0.5  # Added noise leaves 0..1 by less than this, and normalising by more.
_SCANNED_AT_ONCE = 64
_GLOBAL_GENERATORS = threading.Lock()  # Images are cached by several threads.


@dataclass(frozen=True)
class Scanned:
    """What one sample holds when it is seeded by its index."""

    index: int
    size: Size
    checksum: int
    target: Any  # a label, or `Objects`
    dropped_boxes: int


class OwnSamples:
    """Reads samples under a seed, and names the sample in any error."""

    def __init__(self, key: str, dataset: Any, *, has_boxes: bool) -> None:
        self.key, self.dataset, self.has_boxes = key, dataset, has_boxes
        self._seed = Seeder(dataset)

    def read(self, index: int, seed: int) -> tuple[Any, Any]:
        """The image and its target, as the dataset gives them. A bare image has no label."""
        try:
            with _GLOBAL_GENERATORS:
                self._seed(seed)
                sample = self.dataset[index]
        except Exception as error:
            raise InputError(f"{self.key}[{index}]: {type(error).__name__}: {error}") from error
        if isinstance(sample, tuple | list) and len(sample) > 1:
            return sample[0], sample[1]
        if isinstance(sample, Mapping):
            raise InputError(f"{self.key}[{index}]: is a dict. Give a tuple, (image, target).")
        return sample, NO_LABEL

    def scan(self, workers: int) -> list[Scanned | InputError]:
        """Read every sample once, since the sizes, classes and anchors depend on all of them."""
        chunks = range(0, len(self.dataset), _SCANNED_AT_ONCE)
        loading: Any = load_batches(self, chunks, workers=workers, device=torch.device("cpu"))
        return [each for chunk in loading for each in chunk["scanned"]]

    def __getitem__(self, start: int) -> dict[str, Any]:
        indices = range(len(self.dataset))[start : start + _SCANNED_AT_ONCE]
        return {"scanned": [self._scan_one(index) for index in indices]}

    def _scan_one(self, index: int) -> Scanned | InputError:
        try:
            sample = self.read(index, index)
            image, target = convert(*sample, f"{self.key}[{index}]", has_boxes=self.has_boxes)
        except InputError as problem:
            return problem
        dropped = len(sample[1].get("boxes", ())) - len(target.boxes) if self.has_boxes else 0
        return Scanned(index, Size(*image.size), zlib.crc32(image.tobytes()), target, dropped)


@dataclass(frozen=True)
class OwnImages:
    """An `ImageSource` whose images are as they were scanned, which is how they are evaluated."""

    samples: OwnSamples
    indices: Any  # (N,): in the user's dataset
    checksums: Any  # (N,)

    def read(self, index: int, at_least: Size) -> Image.Image:
        theirs = int(self.indices[index])
        return as_image(self.samples.read(theirs, theirs)[0], f"{self.samples.key}[{theirs}]")

    def checksum(self, index: int) -> int:
        return int(self.checksums[index])

    def path(self, index: int) -> None:
        return None


def gather_split(samples: OwnSamples, rows: Sequence[Scanned]) -> Any:
    indices, checksums = np.array([(row.index, row.checksum) for row in rows], np.int64).T
    images = OwnImages(samples, indices, checksums)
    sizes, targets = [row.size for row in rows], [row.target for row in rows]
    if samples.has_boxes:
        return Split.gather(images, sizes, targets)
    return ImageSplit(images, np.array(sizes, np.int64), np.array(targets, np.int64).clip(min=0))


class FreshSamples:
    """Training samples that are drawn anew at each use, by a user's dataset or transform."""

    def __init__(
        self, split: Split | ImageSplit, classes: int, transform: Callable[[Any], Any] | None
    ) -> None:
        self._split, self._classes, self._transform = split, classes, transform
        self._seed = Seeder(transform)

    def draw(self, index: int, seed: int, views: int = 1) -> list[tuple[Image.Image, Any]]:
        """The RGB image and its label or `Objects`, after each of `views` runs of the transform."""
        where, sample = self._read(index, seed)
        samples = [sample] * views
        if self._transform:
            self._seed(zlib.crc32(f"transform/{seed}".encode()))
            where, samples = f"{where} after data.transform", list(map(self._transform, samples))
        drawn = [convert(*each, where, has_boxes=self._split.has_boxes) for each in samples]
        for _, target in drawn:
            labels = target.labels if self._split.has_boxes else np.array([target])
            if self._classes and not ((labels >= 0) & (labels < self._classes)).all():
                raise InputError(f"{where}: has a label outside the {self._classes} classes.")
        return drawn

    def _read(self, index: int, seed: int) -> tuple[str, tuple[Any, Any]]:
        split, images = self._split, self._split.images
        if isinstance(images, OwnImages):
            theirs = int(images.indices[index])
            return f"{images.samples.key}[{theirs}]", images.samples.read(theirs, seed)
        where = str(images.path(index) or f"Image {index}")
        image = images.read(index, Size(*split.sizes[index].tolist()))
        if isinstance(split, ImageSplit):
            return where, (image, int(split.labels[index]))
        objects = split.targets(index)
        target = {"boxes": torch.tensor(objects.boxes), "labels": torch.tensor(objects.labels)}
        return where, (image, target)


def convert(image: Any, target: Any, where: str, *, has_boxes: bool) -> tuple[Image.Image, Any]:
    image = as_image(image, where)
    try:
        return image, _as_objects(target, image) if has_boxes else operator.index(target)
    except (InputError, KeyError, TypeError, ValueError, RuntimeError) as error:
        wanted = "a class's index, as an integer"
        if has_boxes:
            wanted = "a dict of boxes, (K, 4) x0, y0, x1, y1 in pixels, and K integer labels"
        raise InputError(
            f"{where}: its target must be {wanted}, but is {target!r:.200} ({error})"
        ) from None


def as_image(image: Any, where: str) -> Image.Image:
    """A Pillow image, a (C, H, W) tensor or an (H, W, C) array, as RGB."""
    if isinstance(image, Image.Image) and is_deep(image):
        image = np.asarray(image)
    if isinstance(image, Image.Image):
        if image.mode == "RGB":
            return image
        image = image.copy()  # Its boxes belong to the pixels as they lie, so EXIF is dropped.
        image.info = {name: each for name, each in image.info.items() if name == "transparency"}
        return upright_rgb(image)
    if not isinstance(image, Tensor | np.ndarray) or image.ndim not in (2, 3):
        found = getattr(image, "shape", type(image).__name__)
        raise InputError(
            f"{where}: its image must be from Pillow, (C, H, W) or (H, W, C): {found}."
        )
    is_tensor = isinstance(image, Tensor)
    pixels = np.atleast_3d(image.detach().numpy() if isinstance(image, Tensor) else image)
    first, last = (pixels.shape[axis] in (1, 3, 4) for axis in (0, -1))
    if image.ndim == 3 and first and (is_tensor or not last):
        pixels = pixels.transpose(1, 2, 0)
    elif not last:
        raise InputError(f"{where}: its image needs 1, 3 or 4 channels: {tuple(image.shape)}.")
    if pixels.dtype != np.uint8:
        low, high = pixels.min(), pixels.max()
        if not (low >= -_MAX_OVERSHOOT and high <= 1 + _MAX_OVERSHOOT):
            raise InputError(
                f"{where}: its pixels run from {low:.3g} to {high:.3g}, but must be uint8, or "
                "floats in 0..1. Leave Normalize out, since the models normalise their input."
            )
        pixels = np.round(255 * pixels.clip(0, 1)).astype(np.uint8)
    return upright_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def _as_objects(target: Any, image: Image.Image) -> Objects:
    """Boxes are clipped to the image, and dropped if that leaves no area."""
    from halfstep.data.transforms import as_bounding_boxes, corners, has_area  # a slow import

    if not isinstance(target, Mapping):
        raise TypeError("it is not a dict")
    if not target.keys() & {"boxes", "labels"} and target.keys() <= {"image_id"}:
        target = {"boxes": [], "labels": []}  # as torchvision gives an image with no objects
    boxes = as_bounding_boxes(target["boxes"], (image.height, image.width))
    labels = torch.as_tensor(target["labels"]).reshape(-1)
    if len(labels) != len(boxes) or (labels != labels.long()).any() or (labels < 0).any():
        raise ValueError("each box needs one label, from 0 up")
    if not boxes.isfinite().all():
        raise ValueError("a box is not finite")
    kinds = np.zeros(len(labels), np.uint8)
    for name, kind in (("difficult", DIFFICULT), ("iscrowd", CROWD)):
        if np.shape(flags := target.get(name)) == kinds.shape:
            kinds[np.asarray(flags).astype(bool)] = kind
    clipped = corners(boxes)
    return Objects(clipped.numpy(), labels.long().numpy(), kinds).select(has_area(clipped).numpy())
