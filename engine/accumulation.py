"""Cutting a batch into micro-batches, the same way whichever processes run them."""

import logging
import math
from dataclasses import dataclass
from itertools import pairwise

import torch

from halfstep.engine.contract import Batch
from halfstep.engine.distributed.processes import SINGLE_PROCESS, Processes, SharedError
from halfstep.shards import shard_start

log = logging.getLogger(__name__)

MicroBatches = dict[int, Batch]  # by their place in the whole batch


@dataclass
class Accumulation:
    """The micro-batches of each process. `auto` lets running out of memory add more."""

    steps: int = 1
    auto: bool = False

    def split_further(self, samples_per_process: float) -> None:
        size = math.ceil(samples_per_process / self.steps)
        if size == 1:
            raise SharedError("Out of memory with one image at a time. Lower image_size.")
        if not self.auto:
            raise SharedError(
                f"Out of memory with {size} images at a time. Use accumulation=auto, which keeps "
                "the batch and splits it further."
            )
        self.steps *= 2
        log.warning(f"Out of memory, so each batch is now split into {self.steps} micro-batches.")


def batch_length(batch: Batch) -> int:
    return len(next(iter(batch.values()), ()))


def split_microbatches(
    batch: Batch,
    count: int,
    device: torch.device,
    samples: int | None = None,
    processes: Processes = SINGLE_PROCESS,
) -> MicroBatches:
    """`count` near-equal parts of this process's share, less empty ones, on the device."""
    samples, total = samples or batch_length(batch), processes.world_size * count
    indices = range(processes.rank * count, (processes.rank + 1) * count + 1)
    cuts = [shard_start(samples, index, total) for index in indices]
    batch = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
    return {
        index: {name: tensor[start - cuts[0] : end - cuts[0]] for name, tensor in batch.items()}
        for index, (start, end) in zip(indices, pairwise(cuts), strict=False)
        if end > start
    }
