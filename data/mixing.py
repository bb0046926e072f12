"""Mixup and CutMix: drawn on the host, and applied to a batch on the device.

Each image is mixed with the next one of the whole batch, whichever process or micro-batch that
falls in. Both methods blend it in within a rectangle: mixup faintly and all over, CutMix fully.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.rendering import rectangle_masks

MIXING_KEYS = ("mixup", "mixup_alpha", "cutmix", "cutmix_alpha")


@dataclass(frozen=True)
class Mixing:
    """The `data.augment` keys that mix images, and the number of classes."""

    classes: int
    mixup: float = 0
    mixup_alpha: float = 0.2
    cutmix: float = 0
    cutmix_alpha: float = 1

    def draw(self, rng: np.random.Generator, count: int) -> NDArray[np.float32]:
        """Draw (count, 5): x0, y0, x1, y1 in fractions of the image, and the partner's opacity."""
        blends, cuts, prefers_cut = rng.random((3, count)) < [[self.mixup], [self.cutmix], [0.5]]
        cuts &= prefers_cut | ~blends
        opacity = blends * rng.beta(self.mixup_alpha, self.mixup_alpha, count)
        reach = np.sqrt(rng.beta(self.cutmix_alpha, self.cutmix_alpha, (count, 1))) / 2
        centres = rng.random((count, 2))
        corners = np.where(cuts[:, None], np.c_[centres - reach, centres + reach], [0, 0, 1, 1])
        return np.column_stack([corners, np.where(cuts, 1, opacity)]).astype(np.float32)

    def apply(self, batch: dict[str, Tensor], mixes: Tensor) -> dict[str, Tensor]:
        """Mix the first len(mixes) samples. `labels` become (N, classes) probabilities."""
        count, images, labels = len(mixes), batch["images"], batch["labels"]
        opacity = rectangle_masks(mixes[:, :4], images.shape[2]) * mixes[:, 4, None, None]
        one_hot = labels[:, None] == torch.arange(self.classes, device=labels.device)

        def blend(rows: Tensor, weights: Tensor) -> Tensor:
            return rows[:count].float().lerp_(rows.roll(-1, dims=0)[:count].float(), weights)

        return {
            "images": blend(images, opacity[:, None, :, :, None]).round_().to(torch.uint8),
            "labels": blend(one_hot, opacity.mean(dim=(1, 2))[:, None]),
            "indices": batch["indices"][:count],
        }
