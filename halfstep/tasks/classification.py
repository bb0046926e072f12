"""Image classification: the built-in classifier, and a user's own `halfstep.ImageClassifier`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from halfstep.config.models import OwnSettings
from halfstep.config.resolve import ResolvedConfig
from halfstep.config.schema import TrainConfig
from halfstep.data.dataset import ImageDataset, ImageSplit
from halfstep.data.image_batches import StoredImages
from halfstep.engine.contract import Batch
from halfstep.errors import InputError
from halfstep.models.classifier import Classifier
from halfstep.models.classifier.accuracy import AccuracyEvaluator
from halfstep.models.classifier.base import ImageClassifier
from halfstep.tasks import base
from halfstep.tasks.base import EvaluationData, ExportSpec, LoadedModel, Prediction
from halfstep.tasks.datasets import match_classes, require_ground_truth
from halfstep.tasks.exported_models import ExportedClassifier
from halfstep.tasks.images import ImageTask, centre_views, export_metadata, store
from halfstep.tasks.label_issues import issues_from_classes
from halfstep.tasks.own_evaluation import with_own_evaluation
from halfstep.tasks.user_model import build_user_model
from halfstep.visualization.scores import Analysis

Loaded = LoadedModel[ImageClassifier]


class ClassificationTask(ImageTask[ImageClassifier]):
    can_predict = True
    can_check_labels = True

    def build_model(self, config: TrainConfig, classes: Sequence[str]) -> ImageClassifier:
        if not classes and config.data.is_own:
            raise InputError(
                "A classifier needs samples of (image, label), with labels from 0 up, and the "
                "data has images without one. model=moco needs no labels."
            )
        if not classes:
            raise InputError(
                f"data.root={config.data.root}: a classifier needs two or more class folders, and "
                "this has none. Sort the images into one folder per class, or use model=moco, "
                "which needs no labels."
            )
        if isinstance(config.model, OwnSettings):
            return build_user_model(config.model, classes, ImageClassifier)
        return Classifier(classes, **config.model.arguments(), image_size=config.image_size)

    def training_data(
        self, run: base.RunContext[ImageClassifier], dataset: ImageDataset
    ) -> base.TaskData:
        data = super().training_data(run, dataset)
        evaluator = with_own_evaluation(run.model, data.validation.evaluator)
        return data._replace(validation=data.validation._replace(evaluator=evaluator))

    def validation_data(
        self, config: ResolvedConfig, classes: list[str], train: StoredImages, val: StoredImages
    ) -> EvaluationData:
        views = centre_views(config, [(val, range(len(val.split)))], config.batch_size)
        analyse = partial(_analyse, val.split, classes)
        return EvaluationData(views, AccuracyEvaluator(classes), len(val.split), analyse)

    def evaluation_data(
        self, loaded: Loaded, dataset: ImageDataset, split: str, batch_size: int
    ) -> EvaluationData:
        labels, names = match_classes(loaded, dataset.classes)
        relabelled = replace(dataset.splits[split], labels=labels[dataset.splits[split].labels])
        require_ground_truth(relabelled, split)
        known = np.flatnonzero(relabelled.labels >= 0).tolist()
        stored = store(loaded.config, dataset, relabelled)
        views = centre_views(loaded.config, [(stored, known)], batch_size)
        evaluator = with_own_evaluation(loaded.model, AccuracyEvaluator(names))
        analyse = partial(_analyse, relabelled, names)
        issues = partial(issues_from_classes, dataset.splits[split], labels, len(names))
        return EvaluationData(views, evaluator, len(known), analyse, issues)

    def predict(
        self, loaded: Loaded, batch: Batch, min_score: float | None
    ) -> list[list[Prediction]]:
        """Without `min_score`, only each image's likeliest class."""
        scores, labels = loaded.model.logits(batch["images"]).softmax(dim=1).sort(descending=True)
        if min_score is None:
            scores, labels, min_score = scores[:, :1], labels[:, :1], 0
        classes = loaded.classes
        return [
            [Prediction(classes[at], p) for p, at in zip(*row, strict=True) if p >= min_score]
            for row in zip(scores.tolist(), labels.tolist(), strict=True)
        ]

    def embed(self, loaded: Loaded, batch: Batch) -> Tensor:
        """What the last linear layer takes, which also finds the features of a user's model."""
        last: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for layer in loaded.model.modules():
                if isinstance(layer, nn.Linear):
                    hook = layer.register_forward_pre_hook(lambda _, x: last.update(input=x[0]))
                    hooks.enter_context(hook)
            loaded.model.logits(batch["images"])
        if not last or len(last["input"]) != len(batch["images"]):
            raise InputError(
                f"{loaded.weights.origin}: has no features to give. They are the input of a "
                "classifier's last nn.Linear, in a run, a checkpoint or a safetensors export."
            )
        return last["input"].flatten(1)

    def exported_model(
        self, network: nn.Module, config: TrainConfig, classes: Sequence[str], **postprocessing: Any
    ) -> ExportedClassifier:
        return ExportedClassifier(network, classes, getattr(config.model, "label_smoothing", 0))

    def export_spec(self, loaded: Loaded) -> ExportSpec:
        return ExportSpec(
            lambda images: (loaded.model.logits(images).softmax(dim=1),),
            outputs=["scores"],
            metadata=export_metadata(loaded.config),
        )


def _analyse(split: ImageSplit, classes: list[str], outputs: list[Any]) -> Analysis:
    from halfstep.tasks.analysis import analyse_classes  # a slow import

    return analyse_classes(split, classes, outputs)
