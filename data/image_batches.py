"""Classification and MoCo batches: views are sampled on the CPU, and rendered on the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from halfstep.data.canvas import Canvas
from halfstep.data.dataset import ImageSplit
from halfstep.data.fitted_images import FittedImages
from halfstep.data.mixing import Mixing
from halfstep.data.order import MIXING_STREAM, ROTATE_AND_ERASE_STREAM, Order
from halfstep.data.own_datasets import FreshSamples
from halfstep.data.rendering import COLOUR_OPERATIONS, render
from halfstep.data.views import (
    BLUR,
    ERASE,
    GREY,
    ROTATE,
    UNIFORMS_PER_VIEW,
    UNIFORMS_TO_ROTATE_AND_ERASE,
    ViewAugmentation,
    centre_views,
    draw_views,
    with_rotation_and_erasing,
)

_MAX_STORED_SCALE = 1.5  # Crops are cut from a copy this much larger than image_size.


def stored_side(sizes: NDArray[np.int64], image_size: int) -> int:
    return min(int(sizes.max()), math.ceil(_MAX_STORED_SCALE * image_size))


class StoredImages:
    """A split's images, stretched to one square. Crops are sampled for their original shapes."""

    def __init__(self, split: ImageSplit, side: int, *, for_training: bool = False) -> None:
        self.split = split
        canvas = Canvas(side, side, "stretch")
        self._fitted = FittedImages(split.images, split.sizes, canvas, for_training=for_training)
        self.total_bytes = self._fitted.total_bytes
        self.side = side
        self._shape = (len(split), side, side, 3)
        self._resident: Tensor | None = None

    def cache_on(self, device: torch.device) -> None:
        self._resident = torch.from_numpy(self._fitted.decode_all()).view(self._shape).to(device)

    def cache_on_disk(self) -> None:
        self._fitted.cache_on_disk()

    def request(self, indices: NDArray[np.int64]) -> dict[str, Tensor]:
        """Build the CPU part of a batch. It has the pixels too, unless they are on the device."""
        arrays: dict[str, NDArray[np.generic]] = {
            "indices": indices,
            "labels": self.split.labels[indices],
        }
        if self._resident is None:
            arrays["stored"] = np.stack([self._fitted[index] for index in indices])
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def fetch(self, request: dict[str, Tensor]) -> Tensor:
        return request["stored"] if self._resident is None else self._resident[request["indices"]]


@dataclass(frozen=True)
class AugmentedViews:
    stored: StoredImages
    order: Order
    settings: ViewAugmentation
    image_size: int
    views_per_image: int
    fresh: FreshSamples | None = None  # If given, it supplies each view's image and label.
    mixing: Mixing | None = None

    def __getitem__(self, step: int) -> dict[str, Tensor]:
        order = replace(self.order, overlaps=self.mixing is not None)
        indices = order.indices(step)
        if not len(indices):
            return {}
        if self.fresh:
            request, sizes = self._draw(self.fresh, order.seeds(step))
        else:
            request = self.stored.request(indices)
            sizes = self.stored.split.sizes[indices].repeat(self.views_per_image, axis=0)
        uniforms = order.uniforms(step, self.views_per_image * UNIFORMS_PER_VIEW)
        views = draw_views(sizes, uniforms.reshape(len(sizes), -1), self.settings)
        if self.settings.rotate or self.settings.erase:
            count = self.views_per_image * UNIFORMS_TO_ROTATE_AND_ERASE
            uniforms = order.uniforms(step, count, ROTATE_AND_ERASE_STREAM).reshape(len(sizes), -1)
            views = with_rotation_and_erasing(views, uniforms, self.settings)
        if self.mixing:
            rng = order.batch_generator(step, MIXING_STREAM)
            mixes = self.mixing.draw(rng, len(order.whole_batch(step)))
            request["mixes"] = torch.from_numpy(mixes[order.shard(step)])
        by_image = torch.from_numpy(views).unflatten(0, (len(indices), self.views_per_image))
        return request | {"views": by_image}

    def finish(self, request: dict[str, Tensor], step: int) -> dict[str, Tensor]:
        """On the device: `images` (N, views, side, side, 3) uint8, `labels` and `indices` (N,).

        With mixing, `labels` are (N, classes) probabilities.
        """
        settings, views = self.settings, request["views"]
        sources = request["drawn"] if self.fresh else self.stored.fetch(request)[:, None]
        sources = sources.expand(*views.shape[:2], -1, -1, -1).flatten(0, 1)
        # The order of the colour operations is drawn per batch, so that all views go in one pass.
        rng = self.order.batch_generator(step)
        operations = rng.permutation(COLOUR_OPERATIONS).tolist() if settings.jitter else []
        later = {GREY: settings.grey, BLUR: settings.blur}
        later |= {ROTATE: settings.rotate, ERASE: settings.erase}
        operations += [operation for operation, amount in later.items() if amount]
        images = render(sources, views.flatten(0, 1), self.image_size, operations)
        kept = {name: request[name] for name in ("labels", "indices")}
        batch = {"images": images.unflatten(0, views.shape[:2]), **kept}
        return self.mixing.apply(batch, request["mixes"]) if self.mixing else batch

    def _draw(
        self, fresh: FreshSamples, seeds: dict[int, int]
    ) -> tuple[dict[str, Tensor], NDArray[np.int64]]:
        """`drawn` is (N, views, side, side, 3). The (N × views, 2) sizes are before stretching."""
        side = self.stored.side
        drawn = [fresh.draw(index, seed, self.views_per_image) for index, seed in seeds.items()]
        images = [image for views in drawn for image, _ in views]
        squares = (each.resize((side, side), Image.Resampling.BILINEAR) for each in images)
        pixels = np.stack([np.asarray(each) for each in squares])
        request = {
            "drawn": torch.from_numpy(pixels).unflatten(0, (len(seeds), -1)),
            "labels": torch.tensor([max(0, views[0][1]) for views in drawn]),
            "indices": torch.tensor(list(seeds)),
        }
        return request, np.array([each.size for each in images])


@dataclass(frozen=True)
class CentreViews:
    """Centre crops of the chosen images of each source in turn. A batch never mixes sources."""

    sources: Sequence[tuple[StoredImages, Sequence[int]]]
    batch_size: int
    image_size: int
    crop_fraction: float

    def __len__(self) -> int:
        return sum(math.ceil(len(chosen) / self.batch_size) for _, chosen in self.sources)

    def __getitem__(self, number: int) -> dict[str, Tensor]:
        source, indices = self._locate(number)
        stored = self.sources[source][0]
        views = centre_views(stored.split.sizes[indices], self.crop_fraction)
        return stored.request(indices) | {"views": torch.from_numpy(views)}

    def finish(self, request: dict[str, Tensor], number: int) -> dict[str, Tensor]:
        """On the device: `images` (N, side, side, 3) uint8; `labels`, `indices`, `sources` (N,)."""
        source, _ = self._locate(number)
        stored = self.sources[source][0].fetch(request)
        return {
            "images": render(stored, request["views"], self.image_size),
            "labels": request["labels"],
            "indices": request["indices"],
            "sources": torch.full_like(request["labels"], source),
        }

    def _locate(self, number: int) -> tuple[int, NDArray[np.int64]]:
        for source, (_, chosen) in enumerate(self.sources):
            if indices := chosen[number * self.batch_size : (number + 1) * self.batch_size]:
                return source, np.array(indices)
            number -= math.ceil(len(chosen) / self.batch_size)
        raise IndexError(number)
