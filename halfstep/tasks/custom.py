"""A user's own `halfstep.Model` on their own map-style datasets, as `halfstep.fit` trains it."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from halfstep.config.schema import TrainConfig
from halfstep.data.order import Order
from halfstep.engine.contract import Batch, Evaluation, Model
from halfstep.errors import InputError
from halfstep.tasks.base import EvaluationData, LoadedModel, RunContext, Task, TaskData

Samples = Sequence[Mapping[str, Any]]

_ONLY_UNDER_FIT = (
    "This run was trained by halfstep.fit, and a checkpoint never says which code to run. To "
    "continue it, call fit again with resume=."
)


@dataclass(frozen=True)
class SampleDataset:
    splits: dict[str, Samples]
    classes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def fingerprint(self) -> str:
        return f"{len(self.splits['train'])} samples"


@dataclass(frozen=True)
class CustomTask(Task[SampleDataset, Model]):
    """`fit` supplies the model and the dataset. The commands have neither, and refuse its runs."""

    model: Model | None = None
    dataset: SampleDataset | None = None
    brings_own_weights = True

    def read_dataset(self, config: TrainConfig, *, to_train: bool) -> SampleDataset:
        if self.dataset is None:
            raise InputError(_ONLY_UNDER_FIT)
        if not len(self.dataset.splits["train"]):
            raise InputError("The training dataset is empty.")
        return self.dataset

    def build_model(self, config: TrainConfig, classes: Sequence[str]) -> Model:
        if self.model is None:
            raise InputError(_ONLY_UNDER_FIT)
        return self.model

    def training_data(self, run: RunContext[Model], dataset: SampleDataset) -> TaskData:
        train, val = dataset.splits["train"], dataset.splits["val"]
        summary = {"data": f"train {len(train):,} samples; val {len(val):,} samples"}
        validation = _evaluation_data(val, run.order.batch_size)
        return TaskData(_Training(train, run.order), validation, summary)

    def evaluation_data(
        self, loaded: LoadedModel[Model], dataset: SampleDataset, split: str, batch_size: int
    ) -> EvaluationData:
        return _evaluation_data(dataset.splits[split], batch_size)


def _evaluation_data(samples: Samples, batch_size: int) -> EvaluationData:
    return EvaluationData(_Validation(samples, batch_size), _MeanEvaluator(), len(samples))


@dataclass(frozen=True)
class _Training:
    samples: Samples
    order: Order

    def __getitem__(self, step: int) -> Batch:
        return _collate(self.samples, self.order.seeds(step))


@dataclass(frozen=True)
class _Validation:
    samples: Samples
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.batch_size)

    def __getitem__(self, number: int) -> Batch:
        indices = range(len(self.samples))[number * self.batch_size :][: self.batch_size]
        return _collate(self.samples, {index: index for index in indices})


def _collate(samples: Samples, seeds: dict[int, int]) -> Batch:
    """The global generators are seeded for each sample, so that augmentation resumes exactly."""
    rows = []
    for index, seed in seeds.items():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        rows.append(samples[index])
    batch = default_collate(rows) if rows else {}
    if not isinstance(batch, Mapping) or not all(map(torch.is_tensor, batch.values())):
        raise InputError("A sample must be a dict of tensors or numbers, such as {'x': x, 'y': 3}.")
    return dict(batch)


class _MeanEvaluator:
    """The mean loss, and the mean of each of the model's own `metrics`."""

    def evaluate_batch(self, model: Model, batch: Batch) -> tuple[float, float, dict[str, Tensor]]:
        sums, count, _ = model.losses(batch)
        return float(sum(sums.values())), float(count), model.metrics(batch)

    def result(self, outputs: list[tuple[float, float, dict[str, Tensor]]]) -> Evaluation:
        sums, counts, by_batch = zip(*outputs, strict=True)
        loss = sum(sums) / max(1.0, sum(counts))
        metrics = {
            name: torch.cat([each[name] for each in by_batch]).double().mean().item()
            for name in by_batch[0]
        }
        return Evaluation(metrics or {"negative_loss": -loss}, {}, loss)
