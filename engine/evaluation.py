"""Running a model over validation batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from halfstep.engine.accumulation import split_microbatches
from halfstep.engine.contract import Batch, Evaluation, Evaluator, Model
from halfstep.engine.distributed.processes import Processes
from halfstep.engine.gradients import seed_generators
from halfstep.engine.precision import Precision


def in_lockstep(
    batches: Iterator[Batch],
    total: int,
    processes: Processes,
    must_stop: Callable[[], bool] | None = None,
) -> Iterator[tuple[int, Batch]]:
    """This process's `batches`, of the `total` that are dealt out in turn, with their numbers.

    The processes meet before each round, so that they notice a failed one within a batch.
    `must_stop`, if given, is that meeting: it must give all processes the same answer.
    """
    for first in range(0, total, processes.world_size):
        number = first + processes.rank
        batch = next(batches) if number < total else None
        if must_stop() if must_stop else processes.all_reduce_max(0):
            return
        if batch is not None:
            yield number, batch


@torch.no_grad()
def collect_outputs(
    model: Model,
    evaluator: Evaluator[Any],
    batches: Iterable[tuple[int, Batch]],
    precision: Precision,
    seed: int,
    splits: int = 1,
) -> dict[int, list[Any]]:
    """By the batches' numbers. Each is cut into `splits` parts, to fit where training does."""
    model.eval()
    outputs = {}
    for number, batch in batches:
        seed_generators(precision.device, seed, number)  # A validation loss may sample.
        parts = split_microbatches(batch, splits, precision.device)
        with precision.autocast():
            outputs[number] = [evaluator.evaluate_batch(model, part) for part in parts.values()]
    return outputs


def score_outputs(
    own: dict[int, list[Any]], evaluator: Evaluator[Any], processes: Processes, device: torch.device
) -> tuple[Evaluation, list[Any]]:
    """The main process scores all outputs, once. All get its result, and it alone the outputs."""
    outputs = gather_outputs(own, processes, device)
    return processes.run_on_main(lambda: evaluator.result(outputs)), outputs


def gather_outputs(
    own: dict[int, list[Any]], processes: Processes, device: torch.device
) -> list[Any]:
    """In the main process, every process's outputs, as one process would have made them.

    That is in the same order, and on `device` if they were made there. The others get none.
    """
    if processes.world_size > 1:
        sent = tree_map_only(Tensor, lambda x: x if x.device.type == "cpu" else _Sent(x.cpu()), own)
        shares = processes.gather_to_main(sent)
        shares = tree_map_only(_Sent, lambda each: each.tensor.to(device), shares)
        own = {number: each for share in shares for number, each in share.items()}
    return [finding for number in sorted(own) for finding in own[number]]


@dataclass
class _Sent:
    """A GPU's tensor, on its way between hosts."""

    tensor: Tensor
