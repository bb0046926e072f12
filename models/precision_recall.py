"""Precision, recall and F1 from counts, and the score threshold that gives the best F1."""

from typing import Any, NamedTuple

import numpy as np

from halfstep.models.box_matching import Floats, Ints, Matches

# Three decimals, so that a printed threshold keeps exactly the detections that were counted.
SCORE_THRESHOLDS = np.arange(1, 1000) / 1000


class Counts(NamedTuple):
    """Arrays of one shape, whose first axis is the class."""

    hits: Ints
    predicted: Ints
    actual: Ints

    def select(self, index: Any) -> "Counts":
        return Counts(*(each[index] for each in self))

    def total(self) -> "Counts":
        """The sums over the classes that have ground truth, which are those that AP averages."""
        return Counts(*((each * (self.actual > 0)).sum(axis=0) for each in self))

    def rates(self) -> dict[str, Floats]:
        return {
            "precision": self.hits / self.predicted.clip(min=1),
            "recall": self.hits / self.actual.clip(min=1),
            "f1": 2 * self.hits / (self.predicted + self.actual).clip(min=1),
        }

    def figures(self) -> dict[str, float]:
        """The rates and the counts of one class, or of the total."""
        return {name: float(rate) for name, rate in self.rates().items()} | {
            "support": int(self.actual),
            "true_positives": int(self.hits),
            "false_positives": int(self.predicted - self.hits),
            "false_negatives": int(self.actual - self.hits),
        }


def counts_by_threshold(matches: Matches, classes: int) -> Counts:
    """(classes, SCORE_THRESHOLDS) counts at IoU 0.5."""
    passed = np.searchsorted(SCORE_THRESHOLDS.astype(np.float32), matches.scores, side="right")
    counts = np.zeros((2, classes, len(SCORE_THRESHOLDS) + 1), np.int64)
    for each, kept in zip(counts, (matches.is_hit[0, 0], ~matches.is_ignored[0, 0]), strict=True):
        np.add.at(each, (matches.labels[kept], passed[kept]), 1)
    hits, predicted = counts[..., ::-1].cumsum(axis=-1)[..., -2::-1]
    actual = np.broadcast_to(matches.object_counts(classes)[:, None], hits.shape)
    return Counts(hits, predicted, actual)


def best_threshold(counts: Counts) -> float | None:
    """The threshold with the best F1, or the middle one of equals. None if nothing is found."""
    f1 = counts.total().rates()["f1"]
    best = np.flatnonzero(f1 == f1.max())
    return float(SCORE_THRESHOLDS[best[len(best) // 2]]) if f1.any() else None
