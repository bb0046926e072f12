"""Box voting: each confident box moves to the weighted mean of those that NMS would merge it with.

Many anchors and cells find each object, and their errors partly cancel. It runs before NMS, as part
of the network's output, so that an ONNX export needs nothing new from its user.
"""

import torch
from torch import Tensor

from halfstep.models.boxes import iou

_VOTERS = 300  # per image
_EPSILON = 1e-9


def vote(boxes: Tensor, scores: Tensor, min_iou: float) -> Tensor:
    """(N, P, 4) boxes and their (N, P, classes) scores → (N, P, 4) boxes.

    Every weight falls smoothly to zero at its threshold, so that rounding cannot make a box jump.
    """
    best, rows = scores.amax(dim=2).topk(min(_VOTERS, int(scores.shape[1])), dim=1)
    best, rows = best[..., None], rows[..., None]
    voters = boxes.gather(1, rows.expand(-1, -1, 4))
    classes = scores.gather(1, rows.expand(-1, -1, scores.shape[2])) / (best + _EPSILON)
    lead = best - best[:, -1:]  # over the last voter

    with torch.autocast(boxes.device.type, enabled=False):
        support = classes @ (lead * classes).transpose(1, 2)  # (N, voters, voters)
    own, others = voters[:, :, None], voters[:, None]
    weights = (support * (iou(own, others) - min_iou).clamp(min=0))[..., None]
    shifts = (weights * (others - own)).sum(dim=2) / (weights.sum(dim=2) + _EPSILON)
    return boxes.scatter(1, rows.expand(-1, -1, 4), voters + shifts * lead / (best + _EPSILON))
