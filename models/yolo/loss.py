"""The YOLO loss. Shapes are static and nothing syncs with the host: unused slots are masked.

A truth trains every anchor of about its size, in its own cell and the two nearest. Boxes learn by
CIoU, and objectness learns the IoU reached, so that scores rank boxes by how well they fit.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from halfstep.data.batches import NO_OBJECT
from halfstep.engine.contract import Losses
from halfstep.models.boxes import centres_and_sizes, complete_iou, iou
from halfstep.models.yolo.anchors import MOST_SIDE_RATIO, side_ratios
from halfstep.models.yolo.head import CLASSES, OBJECTNESS, HeadOutput

_WEIGHTS = {"box": 2.0, "objectness": 1.0, "class": 1.0}


def yolo_loss(heads: Sequence[HeadOutput], boxes: Tensor, labels: Tensor) -> Losses:
    """For (N, M, 4) boxes and (N, M) labels. The count is of anchors that have a truth."""
    ratios = side_ratios(centres_and_sizes(boxes)[1], torch.cat([head.anchors for head in heads]))
    # The best anchor always matches, so that no truth goes unlearned.
    matches = (ratios < MOST_SIDE_RATIO) | (ratios == ratios.amin(dim=-1, keepdim=True))
    matches = matches & (labels != NO_OBJECT)[..., None]
    per_head = matches.split([len(head.anchors) for head in heads], dim=-1)
    parts = [
        _head_loss(head, boxes, labels, matched)
        for head, matched in zip(heads, per_head, strict=True)
    ]
    *sums, count = torch.stack(parts).sum(dim=0)
    weighted = zip(_WEIGHTS.items(), sums, strict=True)
    return Losses({name: weight * total for (name, weight), total in weighted}, count.detach())


def _head_loss(head: HeadOutput, boxes: Tensor, labels: Tensor, matched: Tensor) -> Tensor:
    """The box, objectness and class sums and the count, for (N, M, A) anchor matches."""
    _, rows, columns, anchors, values = head.logits.shape
    cells, on_grid = _cells_near(centres_and_sizes(boxes)[0] / head.stride, columns, rows)
    # From here each truth appears three times, once a cell: K = 3M.
    cells, boxes = cells.flatten(1, 2), boxes[:, :, None].expand(-1, -1, 3, -1).flatten(1, 2)
    labels = labels[:, :, None].expand(-1, -1, 3).flatten(1, 2)
    is_candidate = (on_grid[..., None] & matched[:, :, None]).flatten(1, 2)  # (N, K, A)
    places = (cells[..., 1] * columns + cells[..., 0])[..., None].expand(-1, -1, anchors)

    grid = head.logits.flatten(1, 2)  # (N, cells, A, values)
    logits = grid.gather(1, places[..., None].expand(-1, -1, -1, values))
    predicted, truth = head.decode(logits, cells[:, :, None]), boxes[:, :, None]

    # Where truths compete for one anchor, it goes to the one that it already fits best.
    overlap = torch.where(is_candidate, iou(predicted.detach(), truth), -1)
    best_overlap = torch.zeros_like(grid[..., 0]).scatter_reduce(1, places, overlap, "amax")
    is_positive = (overlap == best_overlap.gather(1, places)).float()

    class_logits = logits[..., CLASSES]
    one_hot = labels[..., None, None] == torch.arange(class_logits.shape[-1], device=labels.device)
    class_loss = F.binary_cross_entropy_with_logits(
        class_logits, one_hot.float().expand_as(class_logits), reduction="none"
    )
    return torch.stack(
        [
            (is_positive * (1 - complete_iou(predicted, truth))).sum(),
            F.binary_cross_entropy_with_logits(
                grid[..., OBJECTNESS], best_overlap, reduction="sum"
            ),
            (is_positive * class_loss.sum(dim=-1)).sum(),
            is_positive.sum(),
        ]
    )


def _cells_near(centres: Tensor, columns: int, rows: int) -> tuple[Tensor, Tensor]:
    """(N, M, 2) centres in cells → (N, M, 3, 2) own and nearest cells, and which of them exist."""

    def clamped(cells: Tensor) -> Tensor:
        column, row = cells.unbind(dim=-1)
        return torch.stack([column.clamp(0, columns - 1), row.clamp(0, rows - 1)], dim=-1)

    own = clamped(centres.floor())
    towards = torch.where(centres - own < 0.5, -1, 1)[:, :, None] * torch.eye(2, device=own.device)
    cells = own[:, :, None] + F.pad(towards, (0, 0, 1, 0))
    on_grid = clamped(cells)
    return on_grid.long(), (cells == on_grid).all(dim=-1)
