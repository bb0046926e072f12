"""Fitting YOLO's anchors to a dataset's boxes."""

import torch
from torch import Tensor

from halfstep.models.boxes import size_iou

MAX_SIDE_RATIO = 2.2  # An anchor learns from boxes whose sides are within this factor of its own.
_MIN_COVERAGE = 0.98
_MAX_BOXES = 20_000
_ROUNDS = 30


def side_ratios(sizes: Tensor, anchors: Tensor) -> Tensor:
    """Return the (..., A) larger width or height ratio of (..., 2) sizes to (A, 2) anchors."""
    ratios = sizes[..., None, :] / anchors
    return torch.maximum(ratios, 1 / ratios).amax(dim=-1)


def anchors_cover(sizes: Tensor, anchors: Tensor) -> bool:
    """Whether nearly all of the (K, 2) box sizes are within MAX_SIDE_RATIO of some anchor."""
    is_covered = side_ratios(sizes, anchors).amin(dim=1) < MAX_SIDE_RATIO
    return is_covered.float().mean().item() >= _MIN_COVERAGE


def fit_anchors(sizes: Tensor, count: int) -> Tensor:
    """Cluster (K, 2) box sizes into (count, 2) anchors, smallest first, by k-means on IoU."""
    sizes = sizes[sizes.prod(dim=1).argsort(stable=True)].clamp(min=1)
    sizes = sizes[:: max(1, len(sizes) // _MAX_BOXES)]
    # Space the initial anchors evenly in log area, so that rare sizes also get an anchor.
    log_areas = sizes.prod(dim=1).log()
    low, high = log_areas.quantile(torch.tensor([0.01, 0.99])).tolist()
    starts = torch.searchsorted(log_areas, torch.linspace(low, high, count))
    anchors = sizes[starts.clamp(max=len(sizes) - 1)]
    for _ in range(_ROUNDS):
        nearest = size_iou(sizes[:, None], anchors).argmax(dim=1)
        for anchor in nearest.unique():
            anchors[anchor] = sizes[nearest == anchor].log().mean(dim=0).exp()
    return anchors[anchors.prod(dim=1).argsort(stable=True)]
