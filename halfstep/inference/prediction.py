"""Predicting on images exactly as evaluation sees them."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from halfstep.config.tools import UsesTiles
from halfstep.data.dataset import ImageFiles, ImageSource
from halfstep.data.image_files import Size, probe, upright_rgb
from halfstep.data.tiles import Tiling
from halfstep.engine.contract import Batch
from halfstep.engine.finite import NonFiniteOutputError, finite_outputs, require_finite
from halfstep.errors import InputError
from halfstep.tasks.base import LoadedModel, Prediction
from halfstep.tasks.tiled_detection import with_tiles

Key = TypeVar("Key")
Output = TypeVar("Output")
Images = Iterable[tuple[Key, Path | Image.Image]]  # read one batch at a time


def predict_images(
    loaded: LoadedModel[Any], images: Images[Key], batch_size: int, min_score: float | None
) -> Iterator[tuple[Key, list[Prediction] | InputError]]:
    """Each image's predictions, best first, or else why it could not be read."""
    require_predictions(loaded)
    return _run(loaded, images, batch_size, lambda x: loaded.task.predict(loaded, x, min_score))


def embed_images(
    loaded: LoadedModel[Any], images: Images[Key], batch_size: int
) -> Iterator[tuple[Key, Tensor | InputError]]:
    """Each image's fp32 features on the CPU, or else why it could not be read."""
    if not loaded.task.can_embed:
        raise InputError(
            f"{loaded.weights.origin}: holds {loaded.config.model.name}. Only a classifier or "
            "MoCo gives an image's features."
        )

    def embed(batch: Batch) -> Iterable[Tensor]:
        require_finite(features := loaded.task.embed(loaded, batch))
        return features.float().cpu().unbind()

    return _run(loaded, images, batch_size, embed)


def require_predictions(loaded: LoadedModel[Any]) -> None:
    if not loaded.task.can_predict:
        raise InputError(
            f"{loaded.weights.origin}: {loaded.config.model.name} has no classes to predict. "
            f"{loaded.task.prediction_hint}"
        )


def tiled(loaded: LoadedModel[Any], options: UsesTiles) -> LoadedModel[Any]:
    """The model, set to look at tiles too if `tile` says so."""
    if options.tile is None:
        return loaded
    return with_tiles(loaded, Tiling(options.tile, options.tile_overlap, options.batch_size))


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


@dataclass(frozen=True)
class _OpenImage:
    """A source of one image that is already decoded."""

    image: Image.Image

    def read(self, index: int, at_least: Size) -> Image.Image:
        return self.image

    def checksum(self, index: int) -> int:
        return zlib.crc32(self.image.tobytes())

    def path(self, index: int) -> None:
        return None


def prepare_image(loaded: LoadedModel[Any], image: Path | Image.Image) -> Batch:
    """A batch of one, on the CPU."""
    source: ImageSource
    pixel_range = loaded.config.data.pixel_range
    if isinstance(image, Image.Image):
        upright = upright_rgb(image, pixel_range)
        source, sizes = _OpenImage(upright), np.array([upright.size])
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


def _run(
    loaded: LoadedModel[Any],
    images: Images[Key],
    batch_size: int,
    forward: Callable[[Batch], Iterable[Output]],
) -> Iterator[tuple[Key, Output | InputError]]:
    remaining, device = iter(images), loaded.precision.device
    while chosen := list(islice(remaining, 1 if loaded.task.takes_one_image else batch_size)):
        keys, rows = [], []
        for key, image in chosen:
            try:
                rows.append(prepare_image(loaded, image))
                keys.append(key)
            except InputError as problem:
                yield key, problem
        if not rows:
            continue
        batch = {name: torch.cat([row[name] for row in rows]).to(device) for name in rows[0]}
        try:
            with torch.no_grad(), loaded.precision.autocast(), finite_outputs(loaded.model):
                outputs = forward(batch)
        except NonFiniteOutputError:
            raise non_finite_model(loaded) from None
        yield from zip(keys, outputs, strict=True)
