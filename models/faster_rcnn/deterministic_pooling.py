"""RoIAlign with a deterministic backward pass, for `deterministic=true`.

torchvision's CUDA backward kernel adds atomically, in no fixed order. Asked for determinism,
torchvision switches to a compiled Python version, and to an uncompiled one once it has seen too
many shapes. Which of them runs then depends on the process's history, and so would a resume.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor

_ROIS_AT_ONCE = 512  # bounds the backward pass's memory, to about 200 MB at 256 channels


class DeterministicRoiAlign(torch.autograd.Function):
    """torchvision's forward kernel, which is deterministic, and a backward pass by `index_add_`."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, rois: Tensor, scale: float, side: int, sampling_ratio: int
    ) -> Any:
        ctx.save_for_backward(rois)
        ctx.shape, ctx.scale, ctx.sampling_ratio = features.shape, scale, sampling_ratio
        return torch.ops.torchvision.roi_align(
            features, rois, scale, side, side, sampling_ratio, False
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        (rois,) = ctx.saved_tensors
        images, channels, height, width = ctx.shape
        ratio, samples = ctx.sampling_ratio, gradient.shape[2] * ctx.sampling_ratio
        by_pixel = gradient.new_zeros(images * height * width, channels)
        for start in range(0, len(rois), _ROIS_AT_ONCE):
            chunk = slice(start, start + _ROIS_AT_ONCE)
            image = rois[chunk, 0].long()[:, None, None]
            x0, y0, x1, y1 = (rois[chunk, 1:] * ctx.scale).unbind(dim=1)
            # (K, samples, samples, C): a bin's gradient is shared equally by its samples.
            by_sample = gradient[chunk].permute(0, 2, 3, 1)[:, :, None, :, None] / ratio**2
            by_sample = by_sample.expand(-1, -1, ratio, -1, ratio, -1).flatten(3, 4).flatten(1, 2)
            for (row, row_weight), (column, column_weight) in product(
                _neighbours(y0, y1, samples, height), _neighbours(x0, x1, samples, width)
            ):
                pixels = (image * height + row[:, :, None]) * width + column[:, None]
                weights = row_weight[:, :, None] * column_weight[:, None]
                shares = by_sample * weights[..., None]
                by_pixel.index_add_(0, pixels.flatten(), shares.flatten(0, 2))
        return by_pixel.view(images, height, width, -1).permute(0, 3, 1, 2), None, None, None, None


def _neighbours(start: Tensor, end: Tensor, samples: int, size: int) -> list[tuple[Tensor, Tensor]]:
    """Return the (K, samples) indices and weights of each sample's two neighbours on one axis."""
    fractions = (torch.arange(samples, device=start.device, dtype=start.dtype) + 0.5) / samples
    positions = start[:, None] + fractions * (end - start).clamp(min=1)[:, None]
    is_on_map = (positions >= -1) & (positions <= size)
    # A non-finite RoI must still give valid indices, so that the update can be rolled back.
    positions = positions.nan_to_num().clamp(0, size - 1)
    before = positions.long()
    weight_after = positions - before
    return [
        (before, (1 - weight_after) * is_on_map),
        ((before + 1).clamp(max=size - 1), weight_after * is_on_map),
    ]
