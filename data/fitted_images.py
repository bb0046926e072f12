"""A split's images resized for the canvas, either cached in memory or decoded at each use."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from halfstep.data.canvas import Canvas, Pixels
from halfstep.data.dataset import ImageSource
from halfstep.data.image_files import Size
from halfstep.errors import InputError, bulleted

_DECODING_THREADS = 8


class FittedImages:
    """Resized images, whose pixels are the same whether or not they are cached."""

    def __init__(self, source: ImageSource, sizes: NDArray[np.int64], canvas: Canvas) -> None:
        self.canvas = canvas
        self._source = source
        self._fitted = canvas.fit(sizes)
        # (N, 2): canvas pixels per image pixel
        self.scales = (self._fitted / sizes).astype(np.float32)
        self._offsets = np.concatenate([[0], np.cumsum(3 * self._fitted.prod(axis=1))])
        self._cache: NDArray[np.uint8] | None = None

    def __len__(self) -> int:
        return len(self._fitted)

    def __getitem__(self, index: int) -> Pixels:
        size = Size(*self._fitted[index].tolist())
        if self._cache is None:
            image = self._source.read(index, size)
            return np.asarray(image.resize(size, Image.Resampling.BILINEAR))
        flat = self._cache[self._offsets[index] : self._offsets[index + 1]]
        return flat.reshape(size.height, size.width, 3)

    @property
    def total_bytes(self) -> int:
        return int(self._offsets[-1])

    def cache_in_memory(self) -> None:
        """Cache the images in one array, which forked workers share."""
        self._cache = self.decode_all()

    def decode_all(self) -> NDArray[np.uint8]:
        """Decode all images into one flat array, end to end."""
        kept = np.empty(self.total_bytes, np.uint8)

        def decode(index: int) -> str | None:
            try:
                kept[self._offsets[index] : self._offsets[index + 1]] = self[index].ravel()
            except InputError as problem:
                return str(problem)
            return None

        with ThreadPoolExecutor(_DECODING_THREADS) as pool:
            problems = [problem for problem in pool.map(decode, range(len(self))) if problem]
        if problems:
            raise InputError(f"These images are damaged:\n{bulleted(problems)}")
        return kept
