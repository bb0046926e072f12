"""Detection batches, each a pure function of its number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.augment import Augmenter
from halfstep.data.canvas import Canvas
from halfstep.data.dataset import Split
from halfstep.data.fitted_images import FittedImages
from halfstep.data.order import Order

NO_OBJECT = -1
_MIN_BOX_SLOTS = 16
_STEPS_PER_SCALE = 10


@dataclass(frozen=True)
class TrainingBatches:
    augmenter: Augmenter
    order: Order
    multiscale_canvases: Sequence[Canvas] = ()
    epochs: float = math.inf  # the run's length, by which mosaic ends

    def __getitem__(self, step: int) -> dict[str, Tensor]:
        """`images` (N, H, W, 3) uint8, `colour_maps` (N, 3, 4), and padded `boxes` and `labels`."""
        canvases = self.multiscale_canvases or [self.augmenter.images.canvas]
        draw = self.order.batch_generator(step // _STEPS_PER_SCALE)
        canvas = canvases[int(draw.integers(len(canvases)))]
        progress = step / (self.epochs * self.order.steps_per_epoch)
        if not (drawn := list(self.order.at(step))):
            return {}
        images = np.empty((len(drawn), canvas.height, canvas.width, 3), np.uint8)
        samples = [
            self.augmenter.sample(index, rng, canvas, pixels, progress)
            for (index, rng), pixels in zip(drawn, images, strict=True)
        ]
        boxes, labels, colour_maps, cropped_boxes = zip(*samples, strict=True)
        return {
            "images": torch.from_numpy(images),
            "colour_maps": torch.from_numpy(np.stack(colour_maps)),
            **_padded(boxes, labels),
            "counts/cropped_boxes": torch.tensor(cropped_boxes),
        }


@dataclass(frozen=True)
class InferenceBatches:
    images: FittedImages
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.batch_size)

    def __getitem__(self, number: int) -> dict[str, Tensor]:
        """`images` (N, H, W, 3) uint8, their `indices` (N,), `frames` (N, 4) and `scales` (N, 2).

        A frame is the image's x0, y0, x1, y1 on the canvas; a scale, canvas pixels per image pixel.
        """
        start = number * self.batch_size
        indices = list(range(start, min(start + self.batch_size, len(self.images))))
        canvases, frames = [], []
        for index in indices:
            image = self.images[index]
            pixels, (left, top) = self.images.canvas.centre(image)
            canvases.append(pixels)
            frames.append((left, top, left + image.shape[1], top + image.shape[0]))
        return {
            "images": torch.from_numpy(np.stack(canvases)),
            "indices": torch.tensor(indices),
            "frames": torch.tensor(frames, dtype=torch.float32),
            "scales": torch.from_numpy(self.images.scales[indices]),
        }


@dataclass(frozen=True)
class ValidationBatches(InferenceBatches):
    """Inference batches that also have `boxes` and `labels`, for the validation loss."""

    split: Split

    def __getitem__(self, number: int) -> dict[str, Tensor]:
        batch = super().__getitem__(number)
        boxes, labels, _ = zip(*map(self.split.targets, batch["indices"].tolist()), strict=True)
        targets = _padded(boxes, labels)
        scales, starts = (
            pair.repeat(1, 2)[:, None] for pair in (batch["scales"], batch["frames"][:, :2])
        )
        return batch | targets | {"boxes": targets["boxes"] * scales + starts}


def _padded(
    boxes: Sequence[NDArray[np.float32]], labels: Sequence[NDArray[np.int64]]
) -> dict[str, Tensor]:
    """`boxes` (N, M, 4) and `labels` (N, M), whose spare slots have the label NO_OBJECT.

    M is a power of two, so that compiled code sees few shapes.
    """
    slots = 2 ** math.ceil(math.log2(max(_MIN_BOX_SLOTS, *map(len, labels))))
    padded_boxes = np.zeros((len(boxes), slots, 4), np.float32)
    padded_labels = np.full((len(labels), slots), NO_OBJECT, np.int64)
    for row, count in enumerate(map(len, labels)):
        padded_boxes[row, :count], padded_labels[row, :count] = boxes[row], labels[row]
    return {"boxes": torch.from_numpy(padded_boxes), "labels": torch.from_numpy(padded_labels)}
