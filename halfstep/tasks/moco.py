"""Self-supervised pretraining with MoCo, scored by k nearest neighbours where there are labels."""

import math
from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn

from halfstep.config.models import MocoSettings
from halfstep.config.resolve import ResolvedConfig, total_steps
from halfstep.config.schema import TrainConfig
from halfstep.data.dataset import ImageDataset
from halfstep.data.image_batches import StoredImages
from halfstep.engine.contract import Batch
from halfstep.errors import InputError
from halfstep.models.moco import Moco
from halfstep.models.moco.monitor import FeatureMonitor
from halfstep.tasks import base, images
from halfstep.tasks.base import EvaluationData, ExportSpec, LoadedModel, TaskData
from halfstep.tasks.exported_models import ExportedMoco
from halfstep.visualization.scores import Analysis

_MAX_KNN_BANK = 50_000  # training images that vote in the kNN score
_LONG_RUN_STEPS = 100_000


class MocoTask(images.ImageTask[Moco]):
    views_per_image = 2
    prediction_hint = (
        "`embed` gives its features. Or train a classifier on it: model=classifier "
        "freeze=backbone weights=RUN"
    )
    next_command = "train model=classifier freeze=backbone"
    evaluates_with_training_split = True  # which supplies the neighbours

    def read_dataset(self, config: TrainConfig, *, to_train: bool) -> ImageDataset:
        for key in ("mixup", "cutmix"):
            if getattr(config.data.augment, key):
                raise InputError(
                    f"data.augment.{key} mixes labels, and model=moco trains without them. Leave "
                    "it out, or use model=classifier."
                )
        return super().read_dataset(config, to_train=to_train)

    def own_defaults(self, config: TrainConfig, train_images: int) -> dict[str, Any]:
        is_small = images.image_size(config) <= images.MAX_SMALL_IMAGE
        is_long = total_steps(config, train_images) >= _LONG_RUN_STEPS
        version = cast(MocoSettings, config.model).version or (1 if is_small else 2)
        return {
            "model.version": version,
            "model.queue_size": min(65_536, 2 ** int(math.log2(max(1, train_images // 4)))),
            "model.key_momentum": 0.999 if is_long else 0.99,
            "model.temperature": 0.1 if is_small else {1: 0.07, 2: 0.2}[version],
            "data.augment.blur": 0.5 if version == 2 and not is_small else 0.0,
        }

    def build_model(self, config: TrainConfig, classes: Sequence[str]) -> Moco:
        return Moco(**config.model.arguments(), image_size=config.image_size)

    def training_data(self, run: base.RunContext[Moco], dataset: ImageDataset) -> TaskData:
        data = super().training_data(run, dataset)
        if (queue_size := len(run.model.queue)) <= run.order.samples:
            return data
        warning = (
            f"model.queue_size={queue_size} is longer than the {run.order.samples:,} training "
            "images, so each image meets its own older keys as negatives. Shorten it."
        )
        return data._replace(warnings=[warning])

    def validation_data(
        self, config: ResolvedConfig, classes: list[str], train: StoredImages, val: StoredImages
    ) -> EvaluationData:
        return _knn_data(config, classes, train, val, config.batch_size)

    def evaluation_data(
        self, loaded: LoadedModel[Moco], dataset: ImageDataset, split: str, batch_size: int
    ) -> EvaluationData:
        splits = (dataset.train, dataset.splits[split])
        bank, queries = (images.store(loaded.config, dataset, each) for each in splits)
        return _knn_data(loaded.config, dataset.classes, bank, queries, batch_size)

    def exported_model(
        self, network: nn.Module, config: TrainConfig, classes: Sequence[str], **postprocessing: Any
    ) -> ExportedMoco:
        return ExportedMoco(network)

    def embed(self, loaded: LoadedModel[Moco], batch: Batch) -> Tensor:
        return loaded.model.query.features(batch["images"])

    def export_spec(self, loaded: LoadedModel[Moco]) -> ExportSpec:
        return ExportSpec(
            lambda pixels: (loaded.model.query.features(pixels),),
            outputs=["features"],
            metadata=images.export_metadata(loaded.config),
        )

    def shared_module(self, model: Moco) -> nn.Module:
        return model.query.backbone.published_module()  # MoCo's product


def _knn_data(
    config: TrainConfig,
    classes: list[str],
    bank: StoredImages,
    queries: StoredImages,
    batch_size: int,
) -> EvaluationData:
    """The images to score and then, if there are labels, those that vote as their neighbours."""
    sources = [(queries, range(len(queries.split)))]
    if classes:
        count = len(bank.split)
        sources.append((bank, range(0, count, math.ceil(count / _MAX_KNN_BANK))))
    views = images.centre_views(config, sources, batch_size)

    def analyse(outputs: list[Any]) -> Analysis:
        from halfstep.tasks.analysis import analyse_features  # a slow import

        return analyse_features((queries.split, bank.split), classes, outputs)

    return EvaluationData(views, FeatureMonitor(classes), len(queries.split), analyse)
