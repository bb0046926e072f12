"""Error analysis of validation outputs, in one form for detectors and classifiers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.dataset import Split
from halfstep.models.box_matching import IOU_THRESHOLDS, UNMATCHED, Ints, Matches, overlaps
from halfstep.visualization.drawing import Label

Curve = tuple[NDArray[np.float64], NDArray[np.float64]]  # recall, precision


class Mistakes(NamedTuple):
    predictions: dict[int, list[Label]]  # By image.
    errors: dict[int, float]  # By image; higher is worse.
    curves: dict[int, Curve]  # By class.
    confusion: NDArray[np.int64]  # Rows are ground truth. A detector's last class is background.
    condition: str  # Which predictions the confusion matrix counts, for its title.


def detection_mistakes(
    split: Split, classes: Sequence[str], matches: Matches, min_score: float
) -> Mistakes:
    """Count errors at IoU 0.5 and `min_score`, ignoring crowd and difficult boxes."""
    is_hit, is_scored = matches.is_hit[0, 0], ~matches.is_ignored[0, 0]
    curves = {
        label: _curve(is_hit[is_scored & (matches.labels == label)], count)
        for label, count in enumerate(matches.object_counts(len(classes)).tolist())
        if count
    }
    kept = np.flatnonzero(matches.scores >= np.float32(min_score))
    predictions: dict[int, list[Label]] = {image: [] for image in range(len(split))}
    columns = (matches.images, matches.labels, matches.boxes, matches.scores)
    for image, label, box, score in zip(*(each[kept].tolist() for each in columns), strict=True):
        predictions[image].append(Label(classes[label], label, box, score))

    background, kept = len(classes), kept[is_scored[kept]]
    objects, missed = _with_wrong_classes(split, matches, kept)
    actual = np.append(split.labels, background)[np.concatenate([objects, missed])]
    predicted = np.concatenate([matches.labels[kept], np.full(len(missed), background)])
    confusion = np.zeros((background + 1, background + 1), np.int64)
    np.add.at(confusion, (actual, predicted), 1)
    images = np.concatenate([matches.images[kept], matches.object_images[missed]])
    errors = dict(enumerate(np.bincount(images, actual != predicted, len(split)).tolist()))
    return Mistakes(predictions, errors, curves, confusion, f"IoU 0.5, score ≥ {min_score:g}")


def _with_wrong_classes(split: Split, matches: Matches, rows: Ints) -> tuple[Ints, Ints]:
    """Each of these detections' object, or UNMATCHED; and the objects that none has found.

    A false positive that lies on a missed object takes it, and so shows as a confusion.
    """
    objects, is_missed = matches.objects[rows], matches.is_counted[0].copy()
    is_missed[objects[objects != UNMATCHED]] = False
    for at in np.flatnonzero(objects == UNMATCHED):
        start, end = split.offsets[matches.images[rows[at]] :][:2]
        candidates = start + np.flatnonzero(is_missed[start:end])
        theirs = split.all_objects.boxes[candidates].astype(np.float64)
        ious = overlaps(matches.boxes[rows[at]], theirs)
        if ious.max(initial=0) >= IOU_THRESHOLDS[0]:
            objects[at] = candidates[ious.argmax()]
            is_missed[objects[at]] = False
    return objects, np.flatnonzero(is_missed)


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
    # Confident mistakes come first, and then the least confident hits.
    margins = (scores * ~is_correct).amax(dim=1) - (scores * is_correct).sum(dim=1)
    errors = dict(zip(predictions, margins.tolist(), strict=True))
    return Mistakes(predictions, errors, curves, confusion, "the top-1 class")


def _curve(hits: NDArray[np.generic], positives: int) -> Curve:
    """Return recall and interpolated precision, given whether each ranked prediction is a hit."""
    true_positives = np.cumsum(np.append(0, hits), dtype=np.float64)  # It starts at recall 0.
    precision = true_positives / np.arange(len(true_positives)).clip(min=1)
    return true_positives / positives, np.maximum.accumulate(precision[::-1])[::-1]
