"""Predicting on images exactly as evaluation sees them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from halfstep.data.dataset import ImageArray, ImageFiles, ImageSource
from halfstep.data.image_files import probe, upright_rgb
from halfstep.engine.contract import Batch
from halfstep.engine.finite import NonFiniteOutputError, finite_outputs
from halfstep.errors import InputError
from halfstep.tasks.base import LoadedModel, Prediction


def predict_images(
    loaded: LoadedModel[Any],
    images: Mapping[str, Path | Image.Image],
    batch_size: int,
    min_score: float | None,
) -> Iterator[tuple[str, list[Prediction] | InputError]]:
    """Each image's predictions, best first, or else why it could not be read."""
    if not loaded.task.can_predict:
        raise InputError(
            f"{loaded.weights.origin}: {loaded.config.model.name} has no classes to predict. "
            f"{loaded.task.prediction_hint}"
        )
    pairs = list(images.items())
    batches = (dict(pairs[at : at + batch_size]) for at in range(0, len(pairs), batch_size))
    return (each for batch in batches for each in _predict(loaded, batch, min_score))


def resolve_min_score(
    loaded: LoadedModel[Any], min_score: float | Literal["best"] | None
) -> float | None:
    if min_score != "best":
        return min_score
    if "min_score" not in loaded.metadata:
        raise InputError(
            f"min_score=best: {loaded.weights.origin} holds no best threshold. Training saves one "
            "with a detector's evaluated weights, once they find an object. Give a number; "
            "`halfstep eval` prints a detector's best."
        )
    return float(loaded.metadata["min_score"])


def prepare_image(loaded: LoadedModel[Any], image: Path | Image.Image) -> Batch:
    """A batch of one, on the CPU."""
    source: ImageSource
    pixel_range = loaded.config.data.pixel_range
    if isinstance(image, Image.Image):
        upright = upright_rgb(image, pixel_range)
        source, sizes = ImageArray(np.asarray(upright)[None]), np.array([upright.size])
    else:
        source = replace(ImageFiles.of([str(image)], [0]), pixel_range=pixel_range)
        sizes = np.array([probe(image).size])
    return loaded.task.preprocess(loaded, source, sizes)


def non_finite_model(loaded: LoadedModel[Any]) -> InputError:
    in_fp32 = "Try precision=fp32. Or else its" if loaded.precision.is_half else "Its"
    return InputError(
        f"{loaded.weights.origin}: gives outputs that are not finite (NaN or infinity). {in_fp32} "
        "training has diverged: use an earlier checkpoint."
    )


def _predict(
    loaded: LoadedModel[Any], images: Mapping[str, Path | Image.Image], min_score: float | None
) -> Iterator[tuple[str, list[Prediction] | InputError]]:
    singles = {}
    for name, image in images.items():
        try:
            singles[name] = prepare_image(loaded, image)
        except InputError as problem:
            yield name, problem
    if rows := list(singles.values()):
        device = loaded.precision.device
        batch = {key: torch.cat([row[key] for row in rows]).to(device) for key in rows[0]}
        try:
            with torch.no_grad(), loaded.precision.autocast(), finite_outputs(loaded.model):
                found = loaded.task.predict(loaded, batch, min_score)
        except NonFiniteOutputError:
            raise non_finite_model(loaded) from None
        yield from zip(singles, found, strict=True)
