"""Putting a detector and its data together from a config."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from halfstep.commands.workload import Workload, existing_folder
from halfstep.config.automatic import resolve_image_size, resolve_recipe
from halfstep.config.datasets import DetectionData
from halfstep.config.models import ModelBase, ModelSettings, YoloSettings
from halfstep.config.schema import TrainConfig
from halfstep.config.section import chosen
from halfstep.data.augment import Augmentation, Augmenter
from halfstep.data.batches import InferenceBatches, TrainingBatches
from halfstep.data.canvas import Canvas
from halfstep.data.dataset import DetectionDataset, Split
from halfstep.data.fitted_images import FittedImages
from halfstep.data.order import Order
from halfstep.data.shapes import generate_shapes
from halfstep.data.voc import read_voc
from halfstep.engine.checkpoint_file import Checkpoint
from halfstep.errors import InputError
from halfstep.models.average_precision import DetectionEvaluator
from halfstep.models.detector import Detector
from halfstep.models.yolo import Yolo

_DETECTORS: dict[type[ModelBase], type[Detector]] = {YoloSettings: Yolo}


def build_detector(settings: ModelSettings, classes: Sequence[str]) -> Detector:
    return _DETECTORS[type(settings)](classes=classes, **_own_settings(settings))


def prepare_detection(
    config: TrainConfig, resumed: Checkpoint | None, donor: Checkpoint | None
) -> Workload:
    """Read the data, resolve what depends on it in `config`, and build the model.

    `donor` is the run that supplies all the initial weights, if one does.
    """
    data, family = config.data, _DETECTORS[type(config.model)]
    image_size = resolve_image_size(config)
    if image_size % family.stride:
        below = image_size // family.stride * family.stride
        nearest = " or ".join(str(size) for size in (below, below + family.stride) if size)
        raise InputError(
            f"image_size={image_size}: {config.model.name} needs a multiple of {family.stride}, "
            f"such as {nearest}."
        )
    dataset = _read_dataset(data)
    resolve_recipe(config, len(dataset.train))
    if resumed:
        canvas = Canvas(**resumed["data"]["canvas"])
    else:
        canvas = Canvas.for_images(dataset.train.sizes, image_size, family.stride, data.resize)
    train, val = (FittedImages(s.images, s.sizes, canvas) for s in (dataset.train, dataset.val))
    gib = (train.total_bytes + val.total_bytes) / 2**30
    if data.cache is None:
        data.cache = gib <= data.cache_gib
    if data.cache:
        train.keep_in_memory()
        val.keep_in_memory()

    is_same_model = donor and donor["config"]["model"]["name"] == config.model.name
    fitted = family.fit_settings(
        _own_settings(config.model),
        _box_sizes(dataset.train, train),
        donor["config"]["model"] if donor and is_same_model else {},
    )
    config.model = config.model.model_validate(config.model.model_dump() | fitted)

    order = Order(len(dataset.train), chosen(config.batch_size), config.seed)
    augmenter = Augmenter(dataset.train, train, Augmentation(**data.augment.model_dump()))
    storage = f"kept in memory ({1024 * gib:,.0f} MiB)" if data.cache else "read at each use"
    return Workload(
        model=build_detector(config.model, dataset.classes),
        order=order,
        training=TrainingBatches(augmenter, order),
        validation=InferenceBatches(val, order.batch_size),
        evaluator=DetectionEvaluator(dataset.val, dataset.classes),
        facts={
            "classes": dataset.classes,
            "train_images": len(dataset.train),
            "fingerprint": dataset.fingerprint(),
            "canvas": asdict(canvas),
        },
        summary={
            "data": f"{dataset.description}\n"
            f"train {_counts(dataset.train)}; val {_counts(dataset.val)}",
            "images": f"{canvas.width}×{canvas.height}, {canvas.resize}, {storage}",
        },
        notes=dataset.notes,
        sample_image=dataset.val.images.path(0),
    )


def _read_dataset(data: DetectionData) -> DetectionDataset:
    folders: dict[str, Path] = {}
    for key in ("root", "annotations", "images"):
        if text := getattr(data, key):
            folders[key] = existing_folder(f"data.{key}", text)
            setattr(data, key, str(folders[key]))
    if data.is_generated:
        return generate_shapes(data.generated.train_images, data.generated.val_images)
    labels = folders.get("annotations") or folders["root"]
    return read_voc(labels, data.val_fraction, folders.get("images") or folders.get("root"))


def _own_settings(settings: ModelSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude=set(ModelBase.model_fields))


def _box_sizes(split: Split, images: FittedImages) -> torch.Tensor:
    boxes = split.all_objects.boxes
    scales = np.repeat(images.scales, np.diff(split.offsets), axis=0)
    return torch.from_numpy((boxes[:, 2:] - boxes[:, :2]) * scales)


def _counts(split: Split) -> str:
    return f"{len(split):,} images, {len(split.all_objects.labels):,} boxes"
