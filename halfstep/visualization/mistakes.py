"""Error analysis of validation outputs, in one form for detectors and classifiers."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.dataset import NORMAL, Split
from halfstep.models.boxes import iou
from halfstep.models.detector import Detections
from halfstep.visualization.drawing import Label

_MAX_IMAGES = 1_000  # A larger detection set is sampled evenly, to keep plotting quick.
_MATCH_IOU = 0.5
_UNMATCHED = -1

Curve = tuple[NDArray[np.float64], NDArray[np.float64]]  # recall, precision


class Mistakes(NamedTuple):
    predictions: dict[int, list[Label]]  # By image.
    errors: dict[int, float]  # By image; higher is worse.
    curves: dict[int, Curve]  # By class.
    confusion: NDArray[np.int64]  # Rows are ground truth. A detector's last class is background.
    condition: str  # Which predictions the confusion matrix counts, for its title.


def detection_mistakes(
    split: Split, classes: Sequence[str], detections: Mapping[int, Detections]
) -> Mistakes:
    """Count errors at the score threshold with the best F1, ignoring crowd and difficult boxes."""
    images = sorted(detections)[:: math.ceil(len(detections) / _MAX_IMAGES)]
    curves, threshold = _curves_and_threshold(split, {image: detections[image] for image in images})
    background = len(classes)
    confusion = np.zeros((background + 1, background + 1), np.int64)
    predictions, errors = {}, {}
    for image in images:
        objects, is_kept = split.objects(image), detections[image].scores >= threshold
        boxes, scores, labels = (column[is_kept] for column in detections[image])
        rows = zip(boxes.tolist(), scores.tolist(), labels.tolist(), strict=True)
        predictions[image] = [Label(classes[i], i, box, score) for box, score, i in rows]
        # Matching ignores the class here, so that a wrong class shows as a confusion.
        matches = _match(_ious(boxes, objects.boxes))
        pairs = [
            (background if match == _UNMATCHED else objects.labels[match], label)
            for match, label in zip(matches, labels.tolist(), strict=True)
            if match == _UNMATCHED or objects.kinds[match] == NORMAL
        ]
        missed = np.setdiff1d(np.flatnonzero(objects.kinds == NORMAL), matches)
        pairs += [(label, background) for label in objects.labels[missed]]
        for pair in pairs:
            confusion[pair] += 1
        errors[image] = float(sum(actual != predicted for actual, predicted in pairs))
    condition = f"IoU {_MATCH_IOU}, score ≥ {threshold:.2f} (best F1)"
    return Mistakes(predictions, errors, curves, confusion, condition)


def classification_mistakes(
    classes: Sequence[str], indices: Tensor, labels: Tensor, top_classes: Tensor, scores: Tensor
) -> Mistakes:
    """`indices` and `labels` are (N,). `top_classes` and `scores` are (N, k), best first."""
    confusion = np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(confusion, (labels.numpy(), top_classes[:, 0].numpy()), 1)
    is_correct = top_classes == labels[:, None]
    order = scores.flatten().argsort(descending=True, stable=True)
    ranked, hits = top_classes.flatten()[order], is_correct.flatten()[order]
    curves = {
        label: _curve(hits[ranked == label].numpy(), int((labels == label).sum()))
        for label in labels.unique().tolist()
    }
    top1 = zip(indices.tolist(), top_classes[:, 0].tolist(), scores[:, 0].tolist(), strict=True)
    predictions = {image: [Label(classes[i], i, None, score)] for image, i, score in top1}
    errors = dict(zip(predictions, (1 - (scores * is_correct).sum(dim=1)).tolist(), strict=True))
    return Mistakes(predictions, errors, curves, confusion, "the top-1 class")


def _curves_and_threshold(
    split: Split, detections: Mapping[int, Detections]
) -> tuple[dict[int, Curve], float]:
    """Return each class's precision-recall curve, and the score threshold with the best F1."""
    rows, counts = [], Counter[int]()
    for image, found in detections.items():
        objects = split.objects(image)
        counts.update(objects.labels[objects.kinds == NORMAL].tolist())
        is_same_class = found.labels.numpy()[:, None] == objects.labels
        matches = _match(_ious(found.boxes, objects.boxes) * is_same_class)
        scored = zip(found.scores.tolist(), found.labels.tolist(), matches, strict=True)
        for score, label, match in scored:
            if match == _UNMATCHED or objects.kinds[match] == NORMAL:
                rows.append((score, label, match != _UNMATCHED))
    scores, labels, hits = np.array(sorted(rows, reverse=True), np.float64).reshape(-1, 3).T
    curves = {label: _curve(hits[labels == label], counts[label]) for label in sorted(counts)}
    f1 = 2 * hits.cumsum() / (np.arange(1, len(hits) + 1) + counts.total())
    return curves, float(scores[f1.argmax()]) if hits.any() else 0.25


def _ious(boxes: Tensor, ground_truth: NDArray[np.float32]) -> NDArray[np.float32]:
    return iou(boxes[:, None], torch.from_numpy(ground_truth)).numpy()


def _match(ious: NDArray[np.float32]) -> list[int]:
    """Greedily give each row (a detection, best first) the unmatched column with the best IoU."""
    matches = [_UNMATCHED] * len(ious)
    for row in np.flatnonzero(ious.max(axis=1, initial=0) >= _MATCH_IOU):
        if ious[row, column := int(ious[row].argmax())] >= _MATCH_IOU:
            matches[row], ious[:, column] = column, 0
    return matches


def _curve(hits: NDArray[np.generic], positives: int) -> Curve:
    """Return recall and interpolated precision, given whether each ranked prediction is a hit."""
    true_positives = np.cumsum(hits, dtype=np.float64)
    precision = true_positives / np.arange(1, len(hits) + 1)
    return true_positives / positives, np.maximum.accumulate(precision[::-1])[::-1]
