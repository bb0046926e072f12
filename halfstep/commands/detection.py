"""Putting a detector and its data together from a config."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from halfstep.commands.workload import Workload, describe_storage, existing_folder, own_settings
from halfstep.config.automatic import resolve_image_size, resolve_recipe, with_defaults
from halfstep.config.datasets import DetectionData
from halfstep.config.models import (
    DetectorOnBackbone,
    FasterRcnnSettings,
    ModelBase,
    ModelSettings,
    SsdSettings,
    YoloSettings,
)
from halfstep.config.schema import TrainConfig
from halfstep.config.section import chosen
from halfstep.data.augment import Augmentation, Augmenter
from halfstep.data.batches import TrainingBatches, ValidationBatches
from halfstep.data.canvas import Canvas
from halfstep.data.dataset import DetectionDataset, Split
from halfstep.data.fitted_images import FittedImages
from halfstep.data.order import Order
from halfstep.data.shapes import generate_shapes
from halfstep.data.voc import read_voc
from halfstep.engine.checkpoint_file import Checkpoint
from halfstep.errors import InputError
from halfstep.models.average_precision import DetectionEvaluator
from halfstep.models.detector import DataProfile, Detector
from halfstep.models.faster_rcnn import FasterRcnn
from halfstep.models.ssd import Ssd
from halfstep.models.yolo import Yolo

_DETECTORS: dict[type[ModelBase], type[Detector]] = {
    YoloSettings: Yolo,
    SsdSettings: Ssd,
    FasterRcnnSettings: FasterRcnn,
}
_FEW_IMAGES = 5_000


def build_detector(settings: ModelSettings, classes: Sequence[str]) -> Detector:
    return _DETECTORS[type(settings)](classes=classes, **own_settings(settings))


def prepare_detection(
    config: TrainConfig, resumed: Checkpoint | None, donor: Checkpoint | None
) -> Workload:
    """Read the data, resolve what depends on it in `config`, and build the model.

    `donor` is the run that supplies all the initial weights, if one does.
    """
    data, family = config.data, _DETECTORS[type(config.model)]
    assert isinstance(data, DetectionData)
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
    storage = describe_storage(data, train.total_bytes + val.total_bytes)
    if data.cache:
        train.keep_in_memory()
        val.keep_in_memory()

    is_same_model = donor and donor["config"]["model"]["name"] == config.model.name
    inherited = donor["config"]["model"] if donor and is_same_model else {}
    if not resumed:
        profile = DataProfile(image_size, _box_sizes(dataset.train, train), inherited)
        config.model = with_defaults(
            config.model, family.fit_settings(config.model.model_dump(), profile)
        )

    order = Order(len(dataset.train), chosen(config.batch_size), config.seed)
    augmenter = Augmenter(dataset.train, train, Augmentation(**data.augment.model_dump()))
    model = build_detector(config.model, dataset.classes)
    return Workload(
        model=model,
        order=order,
        training=TrainingBatches(augmenter, order),
        validation=ValidationBatches(val, order.batch_size, dataset.val),
        evaluator=DetectionEvaluator(dataset.val, dataset.classes, model.max_detections),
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
        notes=dataset.notes + _hints(config, dataset),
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


def _hints(config: TrainConfig, dataset: DetectionDataset) -> list[str]:
    is_small = not config.data.is_generated and len(dataset.train) < _FEW_IMAGES
    if not is_small or config.weights or not isinstance(config.model, DetectorOnBackbone):
        return []
    backbone = "resnet50" if config.model.backbone == "resnet50" else "resnet18"
    return [
        f"{len(dataset.train):,} images are few to learn from scratch. A pretrained backbone does "
        f"better: model.backbone={backbone} weights=hf:timm/{backbone}.a1_in1k"
    ]


def _box_sizes(split: Split, images: FittedImages) -> torch.Tensor:
    boxes = split.all_objects.boxes
    scales = np.repeat(images.scales, np.diff(split.offsets), axis=0)
    return torch.from_numpy((boxes[:, 2:] - boxes[:, :2]) * scales)


def _counts(split: Split) -> str:
    return f"{len(split):,} images, {len(split.all_objects.labels):,} boxes"
