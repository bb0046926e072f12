"""Running a model over validation batches."""

from collections.abc import Iterable
from typing import Any

import torch

from halfstep.engine.contract import Batch, Evaluator, Model
from halfstep.engine.device import micro_batches
from halfstep.engine.gradients import seed_draws
from halfstep.engine.precision import Precision


@torch.no_grad()
def gather_findings(
    model: Model,
    evaluator: Evaluator,
    batches: Iterable[tuple[int, Batch]],
    precision: Precision,
    seed: int,
    splits: int = 1,
) -> list[Any]:
    """For batches with their numbers, each cut into `splits` parts to fit where training does."""
    model.eval()
    findings = []
    for number, batch in batches:
        seed_draws(precision.device, seed, number)  # A validation loss may sample.
        parts = micro_batches(batch, splits, precision.device)
        with precision.autocast():
            findings += [evaluator.add(model, part) for part in parts.values()]
    return findings
