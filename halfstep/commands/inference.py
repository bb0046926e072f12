"""Predicting on images exactly as evaluation sees them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from halfstep.commands.trained import Trained
from halfstep.config.datasets import ImageData
from halfstep.config.section import chosen
from halfstep.data.batches import InferenceBatches
from halfstep.data.dataset import ImageFiles, ImageSource
from halfstep.data.fitted_images import FittedImages
from halfstep.data.image_batches import CentreViews, StoredImages, stored_side
from halfstep.data.image_files import probe, upright_rgb
from halfstep.data.image_sets import ImageArray, ImageSplit
from halfstep.engine.contract import Batch
from halfstep.errors import InputError
from halfstep.models.classifier.base import ImageClassifier
from halfstep.models.detector import Detector

_DETECTION_MIN_SCORE = 0.25


class Prediction(NamedTuple):
    """One object in an image, or one class of it."""

    label: str
    score: float
    box: tuple[float, ...] | None = None  # x0, y0, x1, y1 in the image's pixels; None for a class

    def as_json(self) -> dict[str, Any]:
        box = {"box": [round(corner, 2) for corner in self.box]} if self.box else {}
        return {"label": self.label, "score": self.score, **box}


def predict_images(
    trained: Trained,
    images: Mapping[str, Path | Image.Image],
    batch_size: int,
    min_score: float | None,
) -> Iterator[tuple[str, list[Prediction] | InputError]]:
    """Each image's predictions, best first, or else why it could not be read."""
    if not isinstance(trained.model, Detector | ImageClassifier):
        raise InputError(
            f"{trained.weights.origin}: {trained.config.model.name} has no classes to predict. "
            "Train a classifier on it: model=classifier freeze=backbone weights=RUN"
        )
    names = list(images)
    batches = (names[start : start + batch_size] for start in range(0, len(names), batch_size))
    return (
        each
        for batch in batches
        for each in _predict(trained, {n: images[n] for n in batch}, min_score)
    )


def prepare_image(trained: Trained, image: Path | Image.Image) -> Batch:
    """A batch of one, on the CPU."""
    source: ImageSource
    if isinstance(image, Image.Image):
        upright = upright_rgb(image)
        source, sizes = ImageArray(np.asarray(upright)[None]), np.array([upright.size])
    else:
        source, sizes = ImageFiles.of([str(image)], [0]), np.array([probe(image).size])
    if not isinstance(trained.config.data, ImageData):
        return InferenceBatches(FittedImages(source, sizes, trained.canvas), 1)[0]
    size = chosen(trained.config.image_size)
    stored = StoredImages(
        ImageSplit(source, sizes, np.zeros(1, np.int64)), stored_side(sizes, size)
    )
    views = CentreViews([(stored, range(1))], 1, size, chosen(trained.config.data.centre_crop))
    return views.finish(views[0], 0)


def _predict(
    trained: Trained, images: Mapping[str, Path | Image.Image], min_score: float | None
) -> Iterator[tuple[str, list[Prediction] | InputError]]:
    singles = {}
    for name, image in images.items():
        try:
            singles[name] = prepare_image(trained, image)
        except InputError as problem:
            yield name, problem
    if rows := list(singles.values()):
        batch = {
            key: torch.cat([row[key] for row in rows]).to(trained.precision.device)
            for key in rows[0]
        }
        with torch.no_grad(), trained.precision.autocast():
            found = _run(trained, batch, min_score)
        yield from zip(singles, found, strict=True)


def _run(trained: Trained, batch: Batch, min_score: float | None) -> list[list[Prediction]]:
    model, classes = trained.model, trained.classes
    if isinstance(model, Detector):
        found = model.predict(batch, _DETECTION_MIN_SCORE if min_score is None else min_score)
        by_image = (zip(*(column.tolist() for column in each), strict=True) for each in found)
        return [
            [Prediction(classes[label], score, tuple(box)) for box, score, label in each]
            for each in by_image
        ]
    assert isinstance(model, ImageClassifier)
    scores, labels = model.logits(batch["images"]).softmax(dim=1).sort(dim=1, descending=True)
    return [
        [
            Prediction(classes[label], score)
            for score, label in zip(*row, strict=True)
            if score >= (min_score or 0)
        ][: 1 if min_score is None else None]
        for row in zip(scores.tolist(), labels.tolist(), strict=True)
    ]
