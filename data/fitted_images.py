"""A split's images resized for the canvas: cached in memory or on disk, or decoded at each use."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL
import torch
from numpy.typing import NDArray

from halfstep import __version__
from halfstep.data.canvas import Canvas, Pixels
from halfstep.data.dataset import ImageSource
from halfstep.data.disk_cache import MappedFile, map_images
from halfstep.data.image_files import Size
from halfstep.data.resizing import resize_for_inference, resize_for_training
from halfstep.errors import InputError, bulleted

_DECODING_THREADS = 8
_DECODED_AHEAD = 64


class FittedImages:
    """Resized images, whose pixels are the same whether or not they are cached."""

    def __init__(
        self,
        source: ImageSource,
        sizes: NDArray[np.int64],
        canvas: Canvas,
        *,
        for_training: bool = False,
    ) -> None:
        self.canvas = canvas
        self._source, self._for_training = source, for_training
        self._fitted = canvas.fit(sizes)
        # (N, 2): canvas pixels per image pixel
        self.scales = (self._fitted / sizes).astype(np.float32)
        self._offsets = np.concatenate([[0], np.cumsum(3 * self._fitted.prod(axis=1))])
        self._cache: NDArray[np.uint8] | MappedFile | None = None

    def __len__(self) -> int:
        return len(self._fitted)

    def __getitem__(self, index: int) -> Pixels:
        size = Size(*self._fitted[index].tolist())
        if self._cache is not None:
            flat = self._cache[self._offsets[index] : self._offsets[index + 1]]
            return flat.reshape(size.height, size.width, 3)
        image = self._source.read(index, size)
        if self._for_training:
            return resize_for_training(np.array(image), size)
        return resize_for_inference(image, size)

    @property
    def total_bytes(self) -> int:
        return int(self._offsets[-1])

    def cache_in_memory(self) -> None:
        """Cache the images in one array, which forked workers share."""
        self._cache = self.decode_all()

    def cache_on_disk(self) -> None:
        """Cache the images in a file that is named after all that decides their pixels."""
        if not len(self):
            return
        source, versions = self._source, (__version__, PIL.__version__, torch.__version__)
        reading = type(source).__name__, getattr(source, "pixel_range", None), self._for_training
        checksums = np.fromiter(map(source.checksum, range(len(self))), np.int64)
        identity = (
            ascii((versions, reading)).encode() + checksums.tobytes() + self._fitted.tobytes()
        )
        self._cache = map_images(identity, self._decoded(), self.total_bytes)

    def decode_all(self) -> NDArray[np.uint8]:
        """Decode all images into one flat array, end to end."""
        kept = np.empty(self.total_bytes, np.uint8)
        for index, image in enumerate(self._decoded()):
            kept[self._offsets[index] : self._offsets[index + 1]] = image.ravel()
        return kept

    def _decoded(self) -> Iterator[Pixels]:
        """Yield the images in order. After a damaged one, only look for others to name with it."""

        def decode(index: int) -> Pixels | InputError:
            try:
                return self[index]
            except InputError as problem:
                return problem

        problems, indices = [], range(len(self))
        with ThreadPoolExecutor(_DECODING_THREADS) as pool:
            for start in indices[::_DECODED_AHEAD]:
                for image in pool.map(decode, indices[start : start + _DECODED_AHEAD]):
                    if isinstance(image, InputError):
                        problems.append(str(image))
                    elif not problems:
                        yield image
        if problems:
            raise InputError(f"These images are damaged:\n{bulleted(problems)}")
