"""Cutting a large image into overlapping tiles, each fitted to the canvas as an image would be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.batches import InferenceBatches
from halfstep.data.canvas import Canvas, Pixels
from halfstep.data.dataset import ImageArray
from halfstep.data.fitted_images import FittedImages


@dataclass(frozen=True)
class Tiling:
    side: int  # in the image's pixels
    overlap: float  # the least fraction of a tile that the next one shares
    batch_size: int  # tiles per forward pass

    def windows(self, width: int, height: int) -> NDArray[np.int64]:
        """(T, 4): each tile's x0, y0, x1, y1. An image that fits in one tile has none."""
        corners = [(x, y) for y in self._starts(height) for x in self._starts(width)]
        starts = np.array(corners if len(corners) > 1 else [], np.int64).reshape(-1, 2)
        return np.hstack([starts, np.minimum(starts + self.side, (width, height))])

    def batches(self, pixels: Pixels, canvas: Canvas) -> Iterator[dict[str, Tensor]]:
        """The tiles as inference batches, in the order of `windows`."""
        windows = self.windows(*pixels.shape[1::-1])
        for start in range(0, len(windows), self.batch_size):
            chosen = windows[start : start + self.batch_size]
            tiles = np.stack([pixels[y0:y1, x0:x1] for x0, y0, x1, y1 in chosen])
            fitted = FittedImages(ImageArray(tiles), chosen[:, 2:] - chosen[:, :2], canvas)
            yield InferenceBatches(fitted, len(tiles))[0]

    def _starts(self, length: int) -> list[int]:
        """Spread evenly from edge to edge, so that no tile needs padding."""
        spare = max(0, length - self.side)
        steps = math.ceil(spare / max(1, round(self.side * (1 - self.overlap))))
        return [round(start) for start in np.linspace(0, spare, steps + 1)]
