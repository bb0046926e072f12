"""Putting a classifier or MoCo, and its data, together from a config."""

import math
from collections.abc import Sequence

import numpy as np

from halfstep.commands.own_model import build_own_model
from halfstep.commands.reading import read_image_data
from halfstep.commands.workload import Workload, describe_storage, own_settings
from halfstep.config.automatic import model_defaults, resolve_recipe, with_defaults
from halfstep.config.datasets import ImageData
from halfstep.config.models import MocoSettings, ModelSettings, OwnSettings
from halfstep.config.schema import TrainConfig
from halfstep.config.section import chosen
from halfstep.data.image_batches import AugmentedViews, CentreViews, StoredImages, stored_side
from halfstep.data.order import Order
from halfstep.data.views import ViewAugmentation
from halfstep.engine.contract import Model
from halfstep.engine.device import choose_device
from halfstep.engine.distributed.processes import Processes
from halfstep.errors import InputError
from halfstep.models.classifier import Classifier
from halfstep.models.classifier.accuracy import AccuracyEvaluator
from halfstep.models.classifier.base import ImageClassifier
from halfstep.models.moco import Moco
from halfstep.models.moco.monitor import FeatureMonitor

_LARGEST_SMALL_IMAGE = 64
_MAX_VOTERS = 50_000
_LONG_RUN_STEPS = 100_000


def build_encoder_model(settings: ModelSettings, classes: Sequence[str]) -> Model:
    if isinstance(settings, OwnSettings):
        return build_own_model(settings, classes, ImageClassifier)
    if isinstance(settings, MocoSettings):
        return Moco(**own_settings(settings))
    return Classifier(classes, **own_settings(settings))


def prepare_whole_images(config: TrainConfig, processes: Processes) -> Workload:
    """Read the data, resolve what depends on it in `config`, and build the model."""
    data = config.data
    assert isinstance(data, ImageData)
    dataset, is_moco = read_image_data(data, to_train=True), isinstance(config.model, MocoSettings)
    if not dataset.classes and not is_moco:
        raise InputError(
            f"data.root={data.root}: a classifier needs two or more class folders, and this has "
            "none. Sort the images into one folder a class, or use model=moco, which needs none."
        )
    natural_size = int(np.median(dataset.train.sizes.max(axis=1)))
    size = config.image_size = config.image_size or min(
        model_defaults(config).image_size, natural_size
    )
    resolve_recipe(config, len(dataset.train), processes.world_size)
    order = Order(
        len(dataset.train),
        chosen(config.batch_size),
        config.seed,
        processes.rank,
        processes.world_size,
    )
    settings = _resolve_model(config, data, order)

    side = stored_side(dataset.train.sizes, size)
    train, val = (StoredImages(split, side) for split in (dataset.train, dataset.val))
    storage = describe_storage(data, train.total_bytes + val.total_bytes)
    if data.cache:
        for stored in (train, val):
            stored.cache_on(choose_device(config.device))
    augmentation = ViewAugmentation(**data.augment.model_dump())
    return Workload(
        model=build_encoder_model(settings, dataset.classes),
        dataset=dataset,
        order=order,
        training=AugmentedViews(train, order, augmentation, size, views_per_image=1 + is_moco),
        validation=validation_views(
            val, train if is_moco and dataset.classes else None, order.batch_size, config
        ),
        evaluator=(FeatureMonitor if is_moco else AccuracyEvaluator)(dataset.classes),
        facts={
            "classes": dataset.classes,
            "train_images": order.samples,
            "fingerprint": dataset.fingerprint(),
        },
        summary={
            "data": f"{dataset.description}\n"
            f"train {order.samples:,} images; val {len(dataset.val):,} images",
            "images": f"{size}×{size}, {storage}",
        },
        notes=dataset.notes + _warnings(settings, order),
        needs_workers=not data.cache,
        can_predict=not is_moco,
    )


def validation_views(
    scored: StoredImages, voters: StoredImages | None, batch_size: int, config: TrainConfig
) -> CentreViews:
    """The images to score, and then those that vote as their neighbours."""
    assert isinstance(config.data, ImageData)
    sources = [(scored, range(len(scored.split)))]
    if voters:
        count = len(voters.split)
        sources.append((voters, range(0, count, math.ceil(count / _MAX_VOTERS))))
    return CentreViews(
        sources, batch_size, chosen(config.image_size), chosen(config.data.centre_crop)
    )


def _resolve_model(config: TrainConfig, data: ImageData, order: Order) -> ModelSettings:
    settings = config.model
    is_small = chosen(config.image_size) <= _LARGEST_SMALL_IMAGE
    defaults: dict[str, object] = {"stem": "small" if is_small else "standard"}
    blurs = False
    if isinstance(settings, MocoSettings):
        is_long = chosen(config.epochs) * order.steps_per_epoch >= _LONG_RUN_STEPS
        version = settings.version or (1 if is_small else 2)
        defaults |= {
            "version": version,
            "queue_size": min(65_536, 2 ** int(math.log2(max(1, order.samples // 4)))),
            "key_momentum": 0.999 if is_long else 0.99,
            "temperature": 0.1 if is_small else {1: 0.07, 2: 0.2}[version],
        }
        blurs = version == 2 and not is_small
    if data.augment.blur is None:
        data.augment.blur = 0.5 if blurs else 0.0
    data.centre_crop = data.centre_crop or (1.0 if is_small else 0.875)
    if not isinstance(settings, OwnSettings):
        config.model = with_defaults(settings, defaults)
    return config.model


def _warnings(settings: ModelSettings, order: Order) -> list[str]:
    if isinstance(settings, MocoSettings) and chosen(settings.queue_size) > order.samples:
        return [
            f"model.queue_size={settings.queue_size} is longer than the {order.samples:,} training "
            "images, so each image meets its own older keys as negatives. Shorten it."
        ]
    return []
