"""Top-1, top-5 and per-class accuracy."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.engine.contract import Batch, Evaluation
from halfstep.engine.finite import to_host
from halfstep.models.classifier.base import ImageClassifier


class ClassifierOutputs(NamedTuple):
    indices: Tensor
    labels: Tensor
    classes: Tensor  # (N, up to 5): the predicted classes, most likely first
    scores: Tensor
    loss_sum: float


class AccuracyEvaluator:
    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes

    def evaluate_batch(self, model: ImageClassifier, batch: Batch) -> ClassifierOutputs:
        logits, labels = model.logits(batch["images"]), batch["labels"]
        scores, classes = logits.softmax(dim=1).topk(min(5, logits.shape[1]), dim=1)
        loss_sum = torch.as_tensor(sum(model.compare(logits, labels).sums.values()))
        indices, labels, classes, scores, loss_sum = to_host(
            batch["indices"], labels, classes, scores, loss_sum
        )
        return ClassifierOutputs(indices, labels, classes, scores, float(loss_sum))

    def result(self, outputs: list[ClassifierOutputs]) -> Evaluation:
        labels = torch.cat([each.labels for each in outputs])
        predicted = torch.cat([each.classes for each in outputs])
        hits = predicted == labels[:, None]
        metrics = {"top1": mean(hits[:, 0]), "top5": mean(hits.any(dim=1))}
        loss = sum(each.loss_sum for each in outputs) / len(labels)
        return Evaluation(metrics, by_class("top1", hits[:, 0], labels, self._classes), loss)


def mean(hits: Tensor) -> float:
    return hits.double().mean().item()


def by_class(
    metric: str, hits: Tensor, labels: Tensor, classes: Sequence[str]
) -> dict[str, dict[str, float]]:
    return {
        classes[label]: {metric: mean(hits[labels == label])} for label in labels.unique().tolist()
    }
