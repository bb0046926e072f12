"""The fixed frame that every image of a run is fitted into."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

Resize = Literal["letterbox", "stretch"]
Pixels = NDArray[np.uint8]  # (H, W, 3), RGB

PADDING_GREY = 128
_MAX_RESCALING = 1.4
_FITTING_PERCENTILE = 90  # A few odd images shrink rather than widen the canvas for all.


@dataclass(frozen=True)
class Canvas:
    width: int
    height: int
    resize: Resize

    @classmethod
    def for_images(
        cls, sizes: NDArray[np.int64], longest: int, stride: int, resize: Resize
    ) -> Self:
        """Find the smallest canvas of that longest side that fits most of the (N, 2) sizes."""
        if resize == "stretch":
            return cls(longest, longest, resize)
        fractions = np.percentile(
            sizes / sizes.max(axis=1, keepdims=True), _FITTING_PERCENTILE, axis=0
        )
        width, height = (stride * math.ceil(max(1, round(longest * s)) / stride) for s in fractions)
        return cls(width, height, resize)

    def at_size(self, longest: int, stride: int) -> "Canvas":
        shape = np.array([[self.width, self.height]])
        return replace(self.for_images(shape, longest, stride, "letterbox"), resize=self.resize)

    def multiscale_canvases(self, stride: int) -> list["Canvas"]:
        """List multi-scale canvases, 0.7 to 1.4 times this size (darknet's 320 to 608 for 416)."""
        steps = max(self.width, self.height) / stride
        sizes = range(math.ceil(steps / _MAX_RESCALING), round(steps * _MAX_RESCALING + 0.5) + 1)
        return [self.at_size(stride * size, stride) for size in sizes]

    def fit(self, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        """(..., 2) widths and heights of images → their sizes on this canvas."""
        scale = np.array([self.width, self.height]) / sizes
        if self.resize == "letterbox":
            scale = scale.min(axis=-1, keepdims=True)
        fitted: NDArray[np.int64] = np.maximum(1, np.round(sizes * scale)).astype(np.int64)
        return fitted

    def blank(self) -> Pixels:
        return np.full((self.height, self.width, 3), PADDING_GREY, np.uint8)

    def centre(self, image: Pixels) -> tuple[Pixels, tuple[int, int]]:
        """Centre a fitted image on the canvas. Return the pixels, and its left and top there."""
        height, width, _ = image.shape
        left, top = (self.width - width) // 2, (self.height - height) // 2
        pixels = self.blank()
        pixels[top : top + height, left : left + width] = image
        return pixels, (left, top)
