"""Box voting: each confident box moves to the weighted mean of its like, and lone boxes score less.

Many anchors and cells find each object, and their errors partly cancel. It runs before NMS, as part
of the network's output, so that an ONNX export needs nothing new from its user.
"""

import torch
from torch import Tensor

from halfstep.models.boxes import iou

_VOTERS = 500  # per image
_MIN_IOU = 0.7
_QUORUM = 10  # A box with fewer votes, in units of its own, loses part of its score.
_EPSILON = 1e-9


def vote(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return new (N, P, 4) boxes and (N, P, classes) scores.

    Every change falls smoothly to zero at its threshold, so that rounding cannot make a box jump.
    A score stays above the last voter's, so a crowded image loses none of its objects.
    """
    best, rows = scores.amax(dim=2).topk(min(_VOTERS, int(scores.shape[1])), dim=1)
    best, rows = best[..., None], rows[..., None]
    box_rows, score_rows = rows.expand(-1, -1, 4), rows.expand(-1, -1, scores.shape[2])
    voters, own_scores = boxes.gather(1, box_rows), scores.gather(1, score_rows)
    classes = own_scores / (best + _EPSILON)
    lead = best - best[:, -1:]  # over the last voter

    with torch.autocast(boxes.device.type, enabled=False):
        support = classes @ (lead * classes).transpose(1, 2)  # (N, voters, voters)
    own, others = voters[:, :, None], voters[:, None]
    weights = support * (iou(own, others) - _MIN_IOU).clamp(min=0) / (1 - _MIN_IOU)
    total = weights.sum(dim=2, keepdim=True) + _EPSILON
    shifts = (weights[..., None] * (others - own)).sum(dim=2) / total
    kept = (total / (_QUORUM * lead + _EPSILON)).clamp(max=1).sqrt()
    return (
        boxes.scatter(1, box_rows, voters + shifts * lead / (best + _EPSILON)),
        scores.scatter(1, score_rows, own_scores - classes * lead * (1 - kept)),
    )
