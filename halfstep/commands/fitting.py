"""A workload from a user's own model and map-style datasets, for `halfstep.fit`."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from halfstep.commands.workload import Workload
from halfstep.config.automatic import resolve_recipe
from halfstep.config.schema import TrainConfig
from halfstep.config.section import chosen
from halfstep.data.order import Order
from halfstep.engine.checkpoint.format import Checkpoint
from halfstep.engine.checkpoint.transfer import load_initial_weights
from halfstep.engine.checkpoint.weight_sources import read_weights
from halfstep.engine.contract import Batch, Evaluation, Model
from halfstep.engine.distributed.processes import Processes
from halfstep.errors import InputError

Samples = Sequence[Mapping[str, Any]]


def prepare_own(
    model: Model,
    training: Samples,
    validation: Samples | None,
    config: TrainConfig,
    resumed: Checkpoint | None,
    processes: Processes,
) -> Workload:
    if not len(training):
        raise InputError("The training dataset is empty.")
    resolve_recipe(config, len(training), processes.world_size)
    order = Order(
        len(training), chosen(config.batch_size), config.seed, processes.rank, processes.world_size
    )
    summary = {"data": f"train {len(training):,} samples; val {len(validation or ()):,} samples"}
    if config.weights and not resumed:
        weights = read_weights(config.weights)
        transfer = load_initial_weights(model, weights, [], config.weights_part)
        summary["weights"] = "\n".join([weights.origin, *transfer.describe()])
    return Workload(
        model=model,
        dataset=None,
        order=order,
        training=_Training(training, order),
        validation=_Validation(validation or [], order.batch_size),
        evaluator=_MeanEvaluator() if validation else None,
        facts={
            "classes": [],
            "train_images": len(training),
            "fingerprint": f"{len(training)} samples",
        },
        summary=summary,
        notes=[],
        has_static_shapes=False,
    )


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
    if not isinstance(batch, Mapping) or not all(
        isinstance(each, Tensor) for each in batch.values()
    ):
        raise InputError(
            "A sample must be a dict of tensors or numbers, such as {'x': image, 'y': 3}."
        )
    return dict(batch)


class _MeanEvaluator:
    """The mean loss, and the mean of each of the model's own `metrics`."""

    def evaluate_batch(self, model: Model, batch: Batch) -> tuple[float, float, dict[str, Tensor]]:
        sums, count, _ = model.losses(batch)
        return float(sum(sums.values())), float(count), model.metrics(batch)

    def result(self, findings: list[tuple[float, float, dict[str, Tensor]]]) -> Evaluation:
        sums, counts, by_batch = zip(*findings, strict=True)
        loss = sum(sums) / max(1.0, sum(counts))
        metrics = {
            name: torch.cat([each[name] for each in by_batch]).double().mean().item()
            for name in by_batch[0]
        }
        return Evaluation(metrics or {"negative_loss": -loss}, {}, loss)
