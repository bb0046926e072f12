"""Box maths shared by the detectors. Boxes are (..., 4) fp32: x0, y0, x1, y1."""

import math

import torch
from torch import Tensor

_EPSILON = 1e-7
_MAX_LOG_GROWTH = math.log(1000 / 16)


def from_centres(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def encode_offsets(boxes: Tensor, anchors: Tensor, weights: tuple[float, float]) -> Tensor:
    """Encode boxes as R-CNN does: the centre's shift in anchor sizes, and the log size ratio."""
    (centres, sizes), (anchor_centres, anchor_sizes) = map(centres_and_sizes, (boxes, anchors))
    shifts = (centres - anchor_centres) / anchor_sizes
    growth = (sizes / anchor_sizes).clamp(min=_EPSILON).log()
    return torch.cat([weights[0] * shifts, weights[1] * growth], dim=-1)


def decode_offsets(offsets: Tensor, anchors: Tensor, weights: tuple[float, float]) -> Tensor:
    centres, sizes = centres_and_sizes(anchors)
    growth = (offsets[..., 2:] / weights[1]).clamp(max=_MAX_LOG_GROWTH).exp()
    return from_centres(centres + offsets[..., :2] / weights[0] * sizes, sizes * growth)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Compute the intersection over union of two sets of boxes that broadcast together."""
    start = torch.maximum(first[..., :2], second[..., :2])
    end = torch.minimum(first[..., 2:], second[..., 2:])
    overlap = _area((end - start).clamp(min=0))
    areas = _area(first[..., 2:] - first[..., :2]) + _area(second[..., 2:] - second[..., :2])
    return overlap / (areas - overlap + _EPSILON)


def size_iou(first: Tensor, second: Tensor) -> Tensor:
    """Compute the IoU of (..., 2) widths and heights, as if the boxes shared a centre."""
    overlap = _area(torch.minimum(first, second))
    return overlap / (_area(first) + _area(second) - overlap + _EPSILON)


def complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """Compute CIoU: IoU minus distance and aspect penalties. Finite for equal or empty boxes."""
    overlap = iou(first, second)
    first_centre, first_size = centres_and_sizes(first)
    second_centre, second_size = centres_and_sizes(second)
    hull_start = torch.minimum(first[..., :2], second[..., :2])
    hull = torch.maximum(first[..., 2:], second[..., 2:]) - hull_start
    distance = (first_centre - second_centre).square().sum(-1) / (hull.square().sum(-1) + _EPSILON)
    aspect = (2 / math.pi * (_slope(first_size) - _slope(second_size))).square()
    aspect_weight = (aspect / (1 - overlap + aspect).clamp(min=_EPSILON)).detach()
    return overlap - distance - aspect_weight * aspect


def _area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]  # The backward pass of prod() syncs with the host.


def _slope(sizes: Tensor) -> Tensor:
    return torch.atan2(sizes[..., 0] + _EPSILON, sizes[..., 1] + _EPSILON)
