"""Predicting and scoring with a detector on each image and on its overlapping tiles."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfstep.data.batches import InferenceBatches
from halfstep.data.canvas import Canvas
from halfstep.data.dataset import DetectionDataset, ImageSource, Split
from halfstep.data.fitted_images import FittedImages
from halfstep.data.image_files import Size
from halfstep.data.tiles import Tiling
from halfstep.engine.contract import Batch, Evaluation
from halfstep.errors import InputError
from halfstep.models.average_precision import (
    MIN_SCORE,
    DetectionOutputs,
    average_precision,
    detections_by_image,
)
from halfstep.models.detector import Detections, Detector
from halfstep.models.tile_merging import merge_views
from halfstep.tasks.base import EvaluationData, LoadedModel
from halfstep.tasks.datasets import match_classes, require_ground_truth
from halfstep.tasks.detection import DetectionTask, canvas_of, scoring_data
from halfstep.tasks.own_evaluation import has_own_evaluation

log = logging.getLogger(__name__)


def with_tiles(loaded: LoadedModel[Any], tiling: Tiling) -> LoadedModel[Any]:
    if not loaded.task.finds_boxes:
        raise InputError(
            f"tile={tiling.side}: needs a detector, and {loaded.weights.origin} holds "
            f"{loaded.config.model.name}. Leave it out."
        )
    return replace(loaded, task=TiledDetectionTask(tiling))


class TiledDetectionTask(DetectionTask):
    takes_one_image = True  # The tiles make up the batches.

    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling

    def preprocess(self, loaded: LoadedModel[Detector], image: ImageSource, sizes: Any) -> Batch:
        return _FullImages(image, sizes, FittedImages(image, sizes, canvas_of(loaded)))[0]

    def detect(
        self, loaded: LoadedModel[Detector], batch: Batch, min_score: float
    ) -> list[Detections]:
        return [_detect(loaded.model, batch, canvas_of(loaded), self._tiling, min_score)]

    def evaluation_data(
        self, loaded: LoadedModel[Detector], dataset: DetectionDataset, split: str, batch_size: int
    ) -> EvaluationData:
        labels, names = match_classes(loaded, dataset.classes)
        known = dataset.splits[split].relabelled(labels)
        require_ground_truth(known, split)
        if has_own_evaluation(loaded.model):
            log.warning("The model's own metrics are left out, since they know no tiles.")
        if known.sizes.max() <= self._tiling.side:
            log.warning(f"tile={self._tiling.side} changes nothing, since no image is larger.")
        fitted = FittedImages(known.images, known.sizes, canvas_of(loaded))
        data = scoring_data(loaded.model, replace(dataset, classes=names), known, fitted, 1)
        return data._replace(
            batches=_FullImages(known.images, known.sizes, fitted),
            evaluator=_TiledEvaluator(known, names, fitted.canvas, self._tiling),
        )


@dataclass(frozen=True)
class _FullImages:
    """Inference batches of one image, which also hold its full-size `pixels` (1, H, W, 3)."""

    source: ImageSource
    sizes: Any
    fitted: FittedImages

    def __len__(self) -> int:
        return len(self.fitted)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        pixels = np.array(self.source.read(index, Size(*self.sizes[index].tolist())))
        return InferenceBatches(self.fitted, 1)[index] | {"pixels": torch.from_numpy(pixels)[None]}


@dataclass(frozen=True)
class _TiledEvaluator:
    split: Split
    classes: list[str]
    canvas: Canvas
    tiling: Tiling

    def evaluate_batch(self, model: Detector, batch: Batch) -> DetectionOutputs:
        found = _detect(model, batch, self.canvas, self.tiling, MIN_SCORE)
        return DetectionOutputs([found], batch["indices"].clone())

    def result(self, outputs: list[DetectionOutputs]) -> Evaluation:
        return average_precision(self.split, self.classes, detections_by_image(outputs))


def _detect(
    model: Detector, batch: Batch, canvas: Canvas, tiling: Tiling, min_score: float
) -> Detections:
    _, height, width, _ = batch["pixels"].shape
    if not len(windows := tiling.windows(width, height)):
        return model.predict(batch, min_score)[0]
    floor = min(min_score, MIN_SCORE)  # Weak boxes vote too, so that `min_score` only filters.
    found, device = model.predict(batch, floor), batch["images"].device
    for tiles in tiling.batches(batch["pixels"][0].cpu().numpy(), canvas):
        found += model.predict({name: each.to(device) for name, each in tiles.items()}, floor)
    return merge_views(
        found,
        np.vstack([(0, 0, width, height), windows]),
        min_score=min_score,
        nms_iou=model.nms_iou,
        max_detections=model.max_detections,
    )
