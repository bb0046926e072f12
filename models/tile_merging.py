"""Merging what a detector finds in an image and in its overlapping tiles.

NMS does not do: a tile that cuts an object gives a confident box of a part, whose IoU with the
whole is low. So boxes are compared only where both views can see, and then vote side by side.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from halfstep.models.detector import Detections

Boxes = NDArray[np.float64]  # (..., 4): x0, y0, x1, y1

_MIN_SHARED_IOU = 0.6
_EDGE_ZONE = 0.1  # of a tile's side. A box's side within it may be where the tile cut the object.
_MIN_TRUST = 1e-4
_TINY = 1e-12


def merge_views(
    found: Sequence[Detections],
    windows: NDArray[np.int64],
    *,
    min_score: float,
    nms_iou: float,
    max_detections: int,
) -> Detections:
    """`windows` (V, 4) are the whole image and then its tiles; `found` is in each one's pixels.

    `max_detections` holds for each tile's worth of the image's area.
    """
    views = np.repeat(np.arange(len(found)), [len(each.scores) for each in found])
    boxes, scores, labels = (torch.cat(column).numpy() for column in zip(*found, strict=True))
    frames = windows.astype(np.float64)
    boxes, scores = boxes + np.tile(frames[views, :2], 2), scores.astype(np.float64)
    weights = _trust(boxes, frames[views], frames[0]) * (scores[:, None] ** 2 + _TINY)
    limit = max_detections * math.ceil(_area(frames[0]) / _area(frames[-1]))

    is_free, merged = np.ones(len(scores), bool), list[tuple[float, ...]]()
    for best in np.argsort(-scores, kind="stable"):
        if scores[best] < min_score or len(merged) == limit:  # A vote never raises a score.
            break
        if not is_free[best]:
            continue
        is_near = _area(_clip(boxes[best], frames)) > 0
        is_near[views[best]] = False  # NMS has kept one view's boxes apart.
        rows = np.flatnonzero(is_free & is_near[views] & (labels == labels[best]))
        theirs, seen_by = boxes[rows], frames[views[rows]]
        shared = _iou(_clip(theirs, frames[views[best]]), _clip(boxes[best], seen_by))
        is_same = shared > max(_MIN_SHARED_IOU, nms_iou)
        voters = [best, *rows[is_same]]
        box = np.average(boxes[voters], axis=0, weights=weights[voters])
        is_same |= _iou(theirs, _clip(box, seen_by)) > nms_iou  # the parts that `best` cannot see
        voters = [best, *rows[is_same]]
        is_free[voters] = False
        merged.append((*box, _vote(box, frames, views[voters], scores[voters]), labels[best]))

    table = torch.tensor(merged, dtype=torch.float32).reshape(-1, 6)
    table = table[(table[:, 4] >= min_score) & (table[:, 2:4] > table[:, :2]).all(dim=1)]
    table = table[table[:, 4].argsort(descending=True, stable=True)]
    return Detections(table[:, :4], table[:, 4], table[:, 5].long())


def _trust(boxes: Boxes, frames: Boxes, image: Boxes) -> Boxes:
    """(K, 4): 1 for each side of a box, down to nearly 0 at a tile's edge inside the image."""
    zone = _EDGE_ZONE * np.tile(frames[:, 2:] - frames[:, :2], 2)
    return np.where(frames == image, 1, (((boxes - frames) / zone) ** 2).clip(_MIN_TRUST, 1))


def _vote(
    box: Boxes, frames: Boxes, views: NDArray[np.int64], scores: NDArray[np.float64]
) -> float:
    """The mean score over the views, by how much of the box each sees. A miss counts as 0."""
    by_view = np.zeros(len(frames))
    np.maximum.at(by_view, views, scores)
    weights = (_area(_clip(box, frames)) / (_area(box) + _TINY)) ** 2 + _TINY
    # The whole image is too coarse to speak against the tiles.
    return float(max(np.average(by_view[at:], weights=weights[at:]) for at in (0, 1)))


def _clip(boxes: Boxes, frames: Boxes) -> Boxes:
    starts, ends = np.maximum(boxes, frames)[..., :2], np.minimum(boxes, frames)[..., 2:]
    return np.concatenate([starts, ends], axis=-1)


def _area(boxes: Boxes) -> NDArray[np.float64]:
    return np.asarray(np.maximum(0, boxes[..., 2:] - boxes[..., :2]).prod(axis=-1))


def _iou(first: Boxes, second: Boxes) -> NDArray[np.float64]:
    shared = _area(_clip(first, second))
    return shared / (_area(first) + _area(second) - shared + _TINY)
