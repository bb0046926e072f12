"""Judging features without training on labels: by their neighbours, and by their spread."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from halfstep.engine.contract import Batch, Evaluation, Model
from halfstep.models.classifier.accuracy import by_class, mean
from halfstep.models.moco.model import Moco

log = logging.getLogger(__name__)

_NEIGHBOURS = 200
_TEMPERATURE = 0.1
_QUERIES_AT_ONCE = 512
_COLLAPSED_SPREAD = 0.02


class Embeddings(NamedTuple):
    features: Tensor  # the backbone's, of unit length
    projections: Tensor  # the head's, of unit length
    labels: Tensor
    sources: Tensor  # 0 for a validation image, 1 for a training image that votes
    indices: Tensor  # in their split


class FeatureMonitor:
    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes

    def evaluate_batch(self, model: Model, batch: Batch) -> Embeddings:
        assert isinstance(model, Moco)
        features = model.query.features(batch["images"])
        projections = F.normalize(model.query.head(features).float(), dim=1)
        return Embeddings(
            F.normalize(features, dim=1),
            projections,
            batch["labels"],
            batch["sources"],
            batch["indices"],
        )

    def result(self, outputs: list[Embeddings]) -> Evaluation:
        features, projections, labels, sources, _ = map(torch.cat, zip(*outputs, strict=True))
        votes, asks = sources == 1, sources == 0
        # 1 for points spread evenly over the sphere, and 0 for a collapse to one.
        spread = projections[asks].std(dim=0, correction=0).mean().item() * math.sqrt(
            projections.shape[1]
        )
        if spread < _COLLAPSED_SPREAD:
            log.warning("The features are nearly all alike. If that lasts, lower optimizer.lr.")
        if not self._classes:
            return Evaluation({"spread": spread}, {}, picks_best=False)
        hits = nearest_class(features[asks], features[votes], labels[votes]) == labels[asks]
        per_class = by_class("knn_top1", hits, labels[asks], self._classes)
        return Evaluation({"knn_top1": mean(hits), "spread": spread}, per_class)


def nearest_class(queries: Tensor, bank: Tensor, bank_labels: Tensor) -> Tensor:
    """Each query's class, by a vote of its nearest neighbours weighted by their similarity."""
    guesses, classes = [], int(bank_labels.max()) + 1
    for chunk in queries.split(_QUERIES_AT_ONCE):
        similarities, neighbours = (chunk @ bank.T).topk(min(_NEIGHBOURS, len(bank)), dim=1)
        weights = (similarities / _TEMPERATURE).exp()
        votes = chunk.new_zeros(len(chunk), classes).scatter_add_(
            1, bank_labels[neighbours], weights
        )
        guesses.append(votes.argmax(dim=1))
    return torch.cat(guesses)
