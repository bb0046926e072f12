"""COCO's average precision for any detector."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from halfstep.data.dataset import Split
from halfstep.engine.contract import Batch, Evaluation, Model
from halfstep.models.detector import Detections, Detector

_MIN_SCORE = 0.001
_ALL_AREAS = [0, 1e10]
_IGNORED_AREA = -1  # Truth outside the area range is neither missed nor found, as VOC's difficult.


class DetectionEvaluator:
    def __init__(self, split: Split, classes: Sequence[str]) -> None:
        self._split = split
        self._classes = classes
        self._found: dict[int, Detections] = {}
        self._max_detections = 0

    def reset(self) -> None:
        self._found = {}

    def add(self, model: Model, batch: Batch) -> None:
        assert isinstance(model, Detector)
        self._max_detections = model.max_detections
        detections = model.predict(batch, _MIN_SCORE)
        self._found.update(zip(batch["indices"].tolist(), detections, strict=True))

    def result(self) -> Evaluation:
        return average_precision(self._split, self._classes, self._found, self._max_detections)


def average_precision(
    split: Split, classes: Sequence[str], found: Mapping[int, Detections], max_detections: int
) -> Evaluation:
    """AP over IoU 0.5 to 0.95, and at 0.5. A class with no truth has no score, and no say."""
    truths, guesses = [], []
    for image in range(len(split)):
        boxes, labels, difficult = (column.tolist() for column in split.objects(image))
        for box, label, is_difficult in zip(boxes, labels, difficult, strict=True):
            truth = _annotation(image, box, label)
            truths.append(truth | {"area": _IGNORED_AREA} if is_difficult else truth)
        for box, score, label in zip(*(column.tolist() for column in found[image]), strict=True):
            guesses.append(_annotation(image, box, label) | {"score": score})

    scorer = COCOeval_faster(
        _as_coco(truths, len(split), len(classes)),
        _as_coco(guesses, len(split), len(classes)),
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
    """All ids count from 1, since COCO's scorers take 0 for "unmatched"."""
    return COCO(
        {
            "images": [{"id": number} for number in range(1, images + 1)],
            "categories": [{"id": number} for number in range(1, classes + 1)],
            "annotations": [each | {"id": number} for number, each in enumerate(annotations, 1)],
        }
    )
