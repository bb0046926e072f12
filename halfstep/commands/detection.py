"""Putting a detector and its data together from a config."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from halfstep.commands.darknet_files import network_of
from halfstep.commands.own_model import build_own_model
from halfstep.commands.reading import read_detection_data
from halfstep.commands.workload import Workload, describe_storage, own_settings
from halfstep.config.automatic import model_defaults, resolve_recipe, with_defaults
from halfstep.config.datasets import DetectionData
from halfstep.config.models import (
    DarknetSettings,
    DetectorOnBackbone,
    FasterRcnnSettings,
    ModelBase,
    ModelSettings,
    OwnSettings,
    SsdSettings,
    YoloSettings,
)
from halfstep.config.schema import TrainConfig
from halfstep.config.section import chosen
from halfstep.data.augment import Augmentation, Augmenter
from halfstep.data.batches import TrainingBatches, ValidationBatches
from halfstep.data.canvas import Canvas
from halfstep.data.dataset import CROWD, DetectionDataset, Split
from halfstep.data.fitted_images import FittedImages
from halfstep.data.order import Order
from halfstep.engine.checkpoint.format import Checkpoint
from halfstep.engine.distributed.processes import Processes
from halfstep.errors import InputError
from halfstep.models.average_precision import DetectionEvaluator
from halfstep.models.detector import DataProfile, Detector
from halfstep.models.faster_rcnn import FasterRcnn
from halfstep.models.ssd import Ssd
from halfstep.models.yolo import Yolo
from halfstep.models.yolo.cfg import parse_cfg

_DETECTORS: dict[type[ModelBase], type[Detector]] = {
    YoloSettings: Yolo,
    DarknetSettings: Yolo,
    SsdSettings: Ssd,
    FasterRcnnSettings: FasterRcnn,
}
_FEW_IMAGES = 5_000


def build_detector(settings: ModelSettings, classes: Sequence[str]) -> Detector:
    if isinstance(settings, OwnSettings):
        return build_own_model(settings, classes, Detector)  # type: ignore[type-abstract]
    return _DETECTORS[type(settings)](classes=classes, **own_settings(settings))


def stride_of(settings: ModelSettings, image_size: int) -> int:
    """Also checks that `image_size` is a multiple of it."""
    if isinstance(settings, OwnSettings):
        stride = settings.stride
    else:
        stride = _DETECTORS[type(settings)].stride_for(settings.model_dump())
    if image_size % stride:
        below = image_size // stride * stride
        nearest = " or ".join(str(size) for size in (below, below + stride) if size)
        raise InputError(
            f"image_size={image_size}: {settings.name} needs a multiple of {stride}, such as "
            f"{nearest}."
        )
    return stride


def check_canvas(settings: ModelSettings, canvas: Canvas) -> Canvas:
    if isinstance(settings, DarknetSettings):
        parse_cfg(
            chosen(settings.cfg_text), settings.cfg or "model.cfg", (canvas.width, canvas.height)
        )
    return canvas


def prepare_detection(
    config: TrainConfig,
    resumed: Checkpoint | None,
    inherited: Mapping[str, Any],
    processes: Processes,
) -> Workload:
    """Read the data, resolve what depends on it in `config`, and build the model.

    `inherited` holds the settings that the initial weights' heads were trained with, if any.
    """
    data, family = config.data, _DETECTORS.get(type(config.model))
    assert isinstance(data, DetectionData)
    canvas = Canvas(**resumed["data"]["canvas"]) if resumed else None
    if isinstance(config.model, DarknetSettings) and not config.image_size:
        canvas = Canvas(*network_of(config.model).input_size, data.resize)
        config.image_size = max(canvas.width, canvas.height)
    image_size = config.image_size = config.image_size or model_defaults(config).image_size
    stride = stride_of(config.model, 0 if canvas else image_size)
    dataset = read_detection_data(data, to_train=True)
    resolve_recipe(config, len(dataset.train), processes.world_size)
    canvas = canvas or Canvas.for_images(dataset.train.sizes, image_size, stride, data.resize)
    multiscale_canvases = (
        canvas.multiscale_canvases(stride) if getattr(config.model, "multi_scale", False) else []
    )
    for each in (canvas, *multiscale_canvases):
        check_canvas(config.model, each)
    train, val = (FittedImages(s.images, s.sizes, canvas) for s in (dataset.train, dataset.val))
    storage = describe_storage(data, train.total_bytes + val.total_bytes)
    if data.cache:
        train.cache_in_memory()
        val.cache_in_memory()

    if family and not resumed:
        profile = DataProfile(image_size, _box_sizes(dataset.train, train), inherited)
        config.model = with_defaults(
            config.model, family.fit_settings(config.model.model_dump(), profile)
        )

    order = Order(
        len(dataset.train),
        chosen(config.batch_size),
        config.seed,
        processes.rank,
        processes.world_size,
    )
    augmenter = Augmenter(dataset.train, train, Augmentation(**data.augment.model_dump()))
    model = build_detector(config.model, dataset.classes)
    return Workload(
        model=model,
        dataset=dataset,
        order=order,
        training=TrainingBatches(augmenter, order, multiscale_canvases),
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
        has_static_shapes=family in (Yolo, Ssd),
    )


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
    sizes = (boxes[:, 2:] - boxes[:, :2]) * scales
    is_learned = split.all_objects.kinds != CROWD
    return torch.from_numpy(sizes[is_learned] if is_learned.any() else sizes)


def _counts(split: Split) -> str:
    return f"{len(split):,} images, {len(split.all_objects.labels):,} boxes"
