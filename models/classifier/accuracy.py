"""Top-1, top-5 and per-class accuracy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.engine.contract import Batch, Evaluation, Model
from halfstep.models.classifier.model import Classifier


class AccuracyEvaluator:
    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes

    def add(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor, float]:
        """The labels, the five likeliest classes, and the loss's sum."""
        assert isinstance(model, Classifier)
        logits, labels = model(batch["images"]), batch["labels"]
        guesses = logits.topk(min(5, logits.shape[1]), dim=1).indices
        return labels.cpu(), guesses.cpu(), float(model.compare(logits, labels).sums["class"])

    def result(self, findings: list[tuple[Tensor, Tensor, float]]) -> Evaluation:
        labels, guesses = (torch.cat([each[column] for each in findings]) for column in (0, 1))
        hits = guesses == labels[:, None]
        metrics = {"top1": mean(hits[:, 0]), "top5": mean(hits.any(dim=1))}
        loss = sum(each[2] for each in findings) / len(labels)
        return Evaluation(metrics, by_class("top1", hits[:, 0], labels, self._classes), loss)


def mean(hits: Tensor) -> float:
    return hits.double().mean().item()


def by_class(
    metric: str, hits: Tensor, labels: Tensor, classes: Sequence[str]
) -> dict[str, dict[str, float]]:
    return {
        classes[label]: {metric: mean(hits[labels == label])} for label in labels.unique().tolist()
    }
