"""SSD's loss. Matching and mining are batched, with static shapes and no host sync."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from halfstep.data.batches import NO_OBJECT
from halfstep.engine.contract import Losses
from halfstep.models.boxes import centres_and_sizes, encode_offsets, iou

OFFSET_WEIGHTS = (10.0, 5.0)  # centres and sizes: the inverse of deviations 0.1 and 0.2
_MATCH_IOU = 0.5
_ANCHORS_PER_TRUTH = 5
_MIN_NEXT_BEST_IOU = 0.15
_NEGATIVES_PER_POSITIVE = 3
_TIE_BREAK_PER_PIXEL = 1e-5
_UNMATCHED = -1


class SsdOutput(NamedTuple):
    logits: Tensor  # (N, A, 1 + classes), background first; fp32
    offsets: Tensor  # (N, A, 4); fp32
    anchors: Tensor  # (A, 4)


def match(anchors: Tensor, boxes: Tensor, is_object: Tensor) -> Tensor:
    """(N, A): each anchor's truth, or -1.

    A truth gets its best anchor, and others from IoU 0.5. A small one seldom reaches that, and
    would hardly be learned from one anchor, so its next best few count too.
    """
    overlaps = iou(boxes[:, :, None], anchors)  # (N, M, A)
    # A small box lies wholly inside several anchors, of which the nearest should win.
    apart = centres_and_sizes(boxes)[0][:, :, None] - centres_and_sizes(anchors)[0]
    liking = overlaps - _TIE_BREAK_PER_PIXEL * apart.abs().sum(dim=-1)
    best = liking.topk(_ANCHORS_PER_TRUTH, dim=2).values
    is_next_best = (liking >= best[..., -1:]) & (overlaps >= _MIN_NEXT_BEST_IOU)
    claims = overlaps + _MATCH_IOU * is_next_best + (liking == best[..., :1])
    strongest, truth = torch.where(is_object[..., None], claims, 0).max(dim=1)
    return torch.where(strongest >= _MATCH_IOU, truth, _UNMATCHED)


def ssd_loss(output: SsdOutput, boxes: Tensor, labels: Tensor) -> Losses:
    """Averaged over the matched anchors of the whole batch."""
    matched = match(output.anchors, boxes, labels != NO_OBJECT)
    is_positive, truth = matched != _UNMATCHED, matched.clamp(min=0)
    wanted = boxes.gather(1, truth[..., None].expand(-1, -1, 4))
    wanted = torch.where(is_positive[..., None], wanted, output.anchors)
    targets = encode_offsets(wanted, output.anchors, OFFSET_WEIGHTS)
    box_loss = F.smooth_l1_loss(output.offsets, targets, reduction="none").sum(dim=-1)

    classes = torch.where(is_positive, labels.gather(1, truth) + 1, 0)
    class_loss = -output.logits.log_softmax(dim=-1).gather(2, classes[..., None])[..., 0]
    hardness = torch.where(is_positive, -1, class_loss.detach())
    rank = hardness.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    # An image with no objects is mined as if it had one, or it would teach nothing.
    quota = _NEGATIVES_PER_POSITIVE * is_positive.sum(dim=1, keepdim=True).clamp(min=1)
    is_used = is_positive | (rank < quota)
    sums = {"box": (box_loss * is_positive).sum(), "class": (class_loss * is_used).sum()}
    return Losses(sums, is_positive.sum())
