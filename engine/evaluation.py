"""Running a model over validation batches."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from halfstep.engine.accumulation import cut
from halfstep.engine.contract import Batch, Evaluator, Model
from halfstep.engine.gradients import seed_draws
from halfstep.engine.precision import Precision
from halfstep.engine.processes import Processes


@torch.no_grad()
def gather_findings(
    model: Model,
    evaluator: Evaluator,
    batches: Iterable[tuple[int, Batch]],
    precision: Precision,
    seed: int,
    splits: int = 1,
) -> dict[int, list[Any]]:
    """By the batches' numbers. Each is cut into `splits` parts, to fit where training does."""
    model.eval()
    findings = {}
    for number, batch in batches:
        seed_draws(precision.device, seed, number)  # A validation loss may sample.
        parts = cut(batch, splits, precision.device)
        with precision.autocast():
            findings[number] = [evaluator.add(model, part) for part in parts.values()]
    return findings


def pool_findings(own: dict[int, list[Any]], processes: Processes) -> list[Any]:
    """Every process's, in the order in which one process would have made them."""
    if processes.count > 1:
        shares = processes.gather(tree_map_only(torch.Tensor, torch.Tensor.cpu, own))
        own = {number: each for share in shares for number, each in share.items()}
    return [finding for number in sorted(own) for finding in own[number]]
