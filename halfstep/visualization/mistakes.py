"""What a model gets right and wrong on the validation data, in one form for every family."""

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

MAX_IMAGES = 1_000  # of a detection set, evenly spaced, to keep the drawing quick
_MATCH_IOU = 0.5

Curve = tuple[NDArray[np.float64], NDArray[np.float64]]  # recall, precision


class Mistakes(NamedTuple):
    predictions: dict[int, list[Label]]  # by image
    badness: dict[int, float]  # by image
    curves: dict[int, Curve]  # by class
    confusion: NDArray[np.int64]  # truth by prediction; a detector's has background last
    condition: str  # under which the confusion was counted


def detection_mistakes(
    split: Split, classes: Sequence[str], found: Mapping[int, Detections]
) -> Mistakes:
    images = sorted(found)[:: -(-len(found) // MAX_IMAGES)]
    rows, truths = [], np.zeros(len(classes), np.int64)
    for image in images:
        objects, guesses = split.objects(image), found[image]
        np.add.at(truths, objects.labels[objects.kinds == NORMAL], 1)
        overlaps = _overlaps(guesses.boxes, objects.boxes) * (
            guesses.labels.numpy()[:, None] == objects.labels
        )
        for score, label, truth in zip(
            guesses.scores.tolist(), guesses.labels.tolist(), _pair(overlaps), strict=True
        ):
            if truth < 0 or objects.kinds[truth] == NORMAL:
                rows.append((score, label, truth >= 0))
    scores, labels, hits = np.array(sorted(rows, reverse=True), np.float64).reshape(-1, 3).T
    curves = {
        label: _curve(hits[labels == label], count)
        for label, count in enumerate(truths.tolist())
        if count
    }
    f1 = 2 * hits.cumsum() / (np.arange(1, len(hits) + 1) + truths.sum())
    threshold = float(scores[f1.argmax()]) if hits.any() else 0.25

    background = len(classes)
    confusion = np.zeros((background + 1, background + 1), np.int64)
    predictions, badness = {}, {}
    for image in images:
        objects = split.objects(image)
        boxes, kept_scores, kept = (
            column[found[image].scores >= threshold] for column in found[image]
        )
        predictions[image] = [
            Label(classes[at], at, box, score)
            for box, score, at in zip(
                boxes.tolist(), kept_scores.tolist(), kept.tolist(), strict=True
            )
        ]
        paired = _pair(_overlaps(boxes, objects.boxes))
        pairs = [
            (background if truth < 0 else objects.labels[truth], label)
            for truth, label in zip(paired, kept.tolist(), strict=True)
            if truth < 0 or objects.kinds[truth] == NORMAL
        ]
        pairs += [
            (label, background)
            for at, label in enumerate(objects.labels)
            if at not in paired and objects.kinds[at] == NORMAL
        ]
        for pair in pairs:
            confusion[pair] += 1
        badness[image] = float(sum(truth != guess for truth, guess in pairs))
    return Mistakes(
        predictions, badness, curves, confusion, f"IoU 0.5, score ≥ {threshold:.2f} (best F1)"
    )


def class_mistakes(
    classes: Sequence[str], indices: Tensor, labels: Tensor, guesses: Tensor, scores: Tensor
) -> Mistakes:
    """From each image's (N, k) likeliest classes and their scores."""
    confusion = np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(confusion, (labels.numpy(), guesses[:, 0].numpy()), 1)
    is_right = guesses == labels[:, None]
    order = scores.flatten().argsort(descending=True, stable=True)
    ranked, hits = guesses.flatten()[order], is_right.flatten()[order]
    curves = {
        label: _curve(hits[ranked == label].numpy(), int((labels == label).sum()))
        for label in labels.unique().tolist()
    }
    firsts = zip(indices.tolist(), guesses[:, 0].tolist(), scores[:, 0].tolist(), strict=True)
    predictions = {
        image: [Label(classes[label], label, None, score)] for image, label, score in firsts
    }
    badness = dict(
        zip(indices.tolist(), (1 - (scores * is_right).sum(dim=1)).tolist(), strict=True)
    )
    return Mistakes(predictions, badness, curves, confusion, "the likeliest class")


def _overlaps(boxes: Tensor, truths: NDArray[np.float32]) -> NDArray[np.float32]:
    return iou(boxes[:, None], torch.from_numpy(truths)).numpy()


def _pair(overlaps: NDArray[np.float32]) -> list[int]:
    """For each detection, best first, the free truth that it overlaps most; or -1."""
    paired = [-1] * len(overlaps)
    for row in np.flatnonzero(overlaps.max(axis=1, initial=0) >= _MATCH_IOU):
        if overlaps[row, truth := int(overlaps[row].argmax())] >= _MATCH_IOU:
            paired[row], overlaps[:, truth] = truth, 0
    return paired


def _curve(hits: NDArray[np.generic], truths: int) -> Curve:
    found = np.cumsum(hits, dtype=np.float64)
    precision = found / np.arange(1, len(found) + 1)
    return found / truths, np.maximum.accumulate(precision[::-1])[::-1]
