"""Detection batches, each a pure function of its number."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfstep.data.augment import Augmenter
from halfstep.data.fitted_images import FittedImages
from halfstep.data.order import Order

NO_OBJECT = -1
_FEWEST_BOX_SLOTS = 16


@dataclass(frozen=True)
class TrainingBatches:
    augmenter: Augmenter
    order: Order

    def __getitem__(self, step: int) -> dict[str, Tensor]:
        """`images` (N, H, W, 3) uint8, `colour_maps` (N, 3, 4), `boxes` (N, M, 4), `labels` (N, M).

        Spare slots have the label NO_OBJECT. M is a power of two, so compiled code sees few shapes.
        """
        samples = [self.augmenter.sample(index, rng) for index, rng in self.order.at(step)]
        most = max(_FEWEST_BOX_SLOTS, *(len(sample.labels) for sample in samples))
        slots = 2 ** math.ceil(math.log2(most))
        boxes = np.zeros((len(samples), slots, 4), np.float32)
        labels = np.full((len(samples), slots), NO_OBJECT, np.int64)
        for row, sample in enumerate(samples):
            boxes[row, : len(sample.labels)] = sample.boxes
            labels[row, : len(sample.labels)] = sample.labels
        arrays = {
            "images": np.stack([sample.pixels for sample in samples]),
            "colour_maps": np.stack([sample.colour_map for sample in samples]),
            "boxes": boxes,
            "labels": labels,
            "counts/cropped_boxes": np.array([sample.cropped_boxes for sample in samples]),
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


@dataclass(frozen=True)
class InferenceBatches:
    images: FittedImages
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.batch_size)

    def __getitem__(self, number: int) -> dict[str, Tensor]:
        """`images` (N, H, W, 3) uint8, their `indices` (N,), and where each lies on the canvas.

        That is its `frames` row, x0, y0, x1, y1, and its `scales` row, per original pixel.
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
