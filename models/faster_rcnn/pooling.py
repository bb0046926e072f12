"""RoIAlign over a feature pyramid, in which each RoI is pooled from the level that suits it."""

import math

import torch
from torch import Tensor
from torchvision.ops import MultiScaleRoIAlign, roi_align
from torchvision.ops.poolers import LevelMapper

from halfstep.models.faster_rcnn.deterministic_pooling import DeterministicRoiAlign

POOLED_SIDE = 7
_SAMPLING_RATIO = 2
_OFF_THE_MAP = -1e4


def pool(
    levels: list[Tensor], rois: Tensor, canvas: tuple[int, int], canonical_size: float
) -> Tensor:
    """Return the (N × R, C, 7, 7) features of (N, R, 4) RoIs."""
    if rois.is_cuda:
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return pool_on_gpu(levels, rois, canvas, canonical_size, is_deterministic)
    features = {str(index): level for index, level in enumerate(levels)}
    # Built on every call, since it caches the scales of the first input size that it sees.
    aligner = MultiScaleRoIAlign(
        list(features), POOLED_SIDE, _SAMPLING_RATIO, canonical_scale=canonical_size
    )
    pooled: Tensor = aligner(features, [rois[at] for at in range(len(rois))], [canvas])
    return pooled


def pool_on_gpu(
    levels: list[Tensor],
    rois: Tensor,
    canvas: tuple[int, int],
    canonical_size: float,
    is_deterministic: bool,
) -> Tensor:
    """As torchvision does, less its host sync for each level. Being deterministic costs one."""
    octaves = [round(math.log2(canvas[0] / level.shape[2])) for level in levels]
    level_of_roi = LevelMapper(octaves[0], octaves[-1], canonical_size)([rois.flatten(0, 1)])
    images = torch.arange(len(rois), dtype=rois.dtype, device=rois.device)
    images, rois = images[:, None].expand(rois.shape[:2]).reshape(-1, 1), rois.flatten(0, 1)
    is_own = level_of_roi == torch.arange(len(levels), device=rois.device)[:, None]
    if is_deterministic:  # Its backward pass is slow, so each level gets only its own RoIs.
        order = level_of_roi.argsort(stable=True)
        rows = torch.split(torch.cat([images, rois], dim=1)[order], is_own.sum(dim=1).tolist())
        parts = [
            DeterministicRoiAlign.apply(level, own, 2.0**-octave, POOLED_SIDE, _SAMPLING_RATIO)
            for level, octave, own in zip(levels, octaves, rows, strict=True)
        ]
        return torch.cat(parts).index_select(0, order.argsort())

    # Every level gets every RoI. Those of other levels lie off its map, where they pool zeros.
    pooled: Tensor | None = None
    for level, octave, mask in zip(levels, octaves, is_own, strict=True):
        placed = torch.cat([images, rois.where(mask[:, None], _OFF_THE_MAP)], dim=1)
        part: Tensor = roi_align(level, placed, POOLED_SIDE, 2.0**-octave, _SAMPLING_RATIO)
        pooled = part if pooled is None else pooled.add_(part)
    assert pooled is not None
    return pooled
