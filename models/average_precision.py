"""COCO's average precision for any detector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from faster_coco_eval import COCO, COCOeval_faster

from halfstep.data.dataset import CROWD, DIFFICULT, Split
from halfstep.engine.contract import Batch, Evaluation
from halfstep.models.boxes import iou
from halfstep.models.detector import Detections, Detector

_MIN_SCORE = 0.001
_ALL_AREAS = [0, 1e10]
_IGNORED_AREA = -1  # COCO neither rewards nor penalises such a box, like VOC's "difficult".


class DetectionOutputs(NamedTuple):
    detections: dict[int, Detections]  # keyed by the image's index in its split
    loss_sum: float
    loss_count: float


@dataclass(frozen=True)
class DetectionEvaluator:
    split: Split
    classes: Sequence[str]
    max_detections: int

    def evaluate_batch(self, model: Detector, batch: Batch) -> DetectionOutputs:
        outputs = model.forward_batch(batch)
        sums, count, _ = model.compare(outputs, batch["boxes"], batch["labels"])
        detections = model.detections(outputs, batch, _MIN_SCORE)
        by_index = dict(zip(batch["indices"].tolist(), detections, strict=True))
        return DetectionOutputs(by_index, float(sum(sums.values())), float(count))

    def result(self, outputs: list[DetectionOutputs]) -> Evaluation:
        by_batch, loss_sums, loss_counts = zip(*outputs, strict=True)
        found = {index: each for batch in by_batch for index, each in batch.items()}
        scores = average_precision(self.split, self.classes, found, self.max_detections)
        return scores._replace(loss=sum(loss_sums) / max(1.0, sum(loss_counts)))


def average_precision(
    split: Split, classes: Sequence[str], found: Mapping[int, Detections], max_detections: int
) -> Evaluation:
    """Compute AP over IoU 0.5 to 0.95, and AP50. Classes with no ground truth are left out."""
    ground_truth, predictions = [], []
    for image in range(len(split)):
        for box, label, kind in zip(*(each.tolist() for each in split.objects(image)), strict=True):
            target = _annotation(image, box, label) | {"iscrowd": int(kind == CROWD)}
            if kind == DIFFICULT:
                # VOC ignores every detection of a difficult box, but COCO one, so repeat the box.
                overlaps = iou(found[image].boxes, torch.tensor(box))
                hits = (found[image].labels == label) & (overlaps >= 0.5)
                ground_truth += [target | {"area": _IGNORED_AREA}] * int(hits.sum())
            else:
                ground_truth.append(target)
        for box, score, label in zip(*(column.tolist() for column in found[image]), strict=True):
            predictions.append(_annotation(image, box, label) | {"score": score})

    scorer = COCOeval_faster(
        _as_coco(ground_truth, len(split), len(classes)),
        _as_coco(predictions, len(split), len(classes)),
        "bbox",
        print_function=lambda *_: None,
    )
    scorer.params.areaRng, scorer.params.areaRngLbl = [_ALL_AREAS], ["all"]
    scorer.params.maxDets = [max_detections]
    scorer.evaluate()
    scorer.accumulate()
    precision = scorer.eval["precision"][..., 0, 0]  # (IoU thresholds, recall levels, classes)

    per_class = {
        name: {"ap": float(curves.mean()), "ap50": float(curves[0].mean())}
        for name, curves in zip(classes, np.moveaxis(precision, -1, 0), strict=True)
        if curves.min() >= 0
    }
    metrics = {
        metric: sum(scores[metric] for scores in per_class.values()) / max(1, len(per_class))
        for metric in ("ap", "ap50")
    }
    return Evaluation(metrics, per_class)


def _annotation(image: int, box: list[float], label: int) -> dict[str, Any]:
    x0, y0, x1, y1 = box
    return {
        "image_id": image + 1,
        "category_id": label + 1,
        "bbox": [x0, y0, x1 - x0, y1 - y0],
        "area": (x1 - x0) * (y1 - y0),
        "iscrowd": 0,
    }


def _as_coco(annotations: list[dict[str, Any]], images: int, classes: int) -> Any:
    """Build a COCO dataset. Ids start at 1, since COCO's scorers use 0 for "unmatched"."""
    return COCO(
        {
            "images": [{"id": number} for number in range(1, images + 1)],
            "categories": [{"id": number} for number in range(1, classes + 1)],
            "annotations": [each | {"id": number} for number, each in enumerate(annotations, 1)],
        }
    )
