"""Matching anchors or proposals to an image's boxes as torchvision does, in bounded memory."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from halfstep.models.crowded import in_chunks, max_over_chunks


class Matches(NamedTuple):
    """Each has one value per candidate."""

    overlap: Tensor  # the highest IoU with any box
    box: Tensor  # that box's index
    is_best: Tensor  # whether some box has no better candidate


def match_boxes(boxes: Tensor, candidates: Tensor) -> Matches:
    """Match (A, 4) candidates to (M, 4) boxes. With no boxes, every overlap is 0."""
    is_best = torch.zeros_like(candidates[:, 0], dtype=torch.bool)
    if not len(boxes):
        return Matches(is_best.float(), is_best.long(), is_best)

    def overlaps() -> Iterator[Tensor]:
        for chunk in in_chunks(boxes, len(candidates)):
            overlap = box_iou(chunk, candidates)
            is_best.logical_or_((overlap == overlap.amax(dim=1, keepdim=True)).any(dim=0))
            yield overlap

    return Matches(*max_over_chunks(overlaps()), is_best)
