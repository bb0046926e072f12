"""Splitting a batch into micro-batches that do not depend on which process runs them."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from halfstep.engine.contract import Batch, Packed
from halfstep.engine.distributed.processes import SINGLE_PROCESS, Processes, SharedError
from halfstep.shards import shard_start

log = logging.getLogger(__name__)

MicroBatches = dict[int, Batch]  # keyed by their index among all processes' micro-batches


@dataclass
class Accumulation:
    """How many micro-batches each process runs. With `auto`, running out of memory doubles it."""

    steps: int = 1
    auto: bool = False

    def split_further(self, samples_per_process: float) -> None:
        """Double the micro-batches after running out of memory, or raise if that is ruled out."""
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


def unpacked(batch: Mapping[str, Tensor | Packed]) -> Any:
    """A micro-batch as its model takes it. One that is packed whole has its own structure."""
    values = {
        name: each if isinstance(each, Tensor) else each.unpack() for name, each in batch.items()
    }
    first, *others = batch
    return values if others or isinstance(batch[first], Tensor) else values[first]


def split_microbatches(
    batch: Batch,
    count: int,
    device: torch.device,
    samples: int | None = None,
    processes: Processes = SINGLE_PROCESS,
) -> MicroBatches:
    """Move this process's shard to the device, and split it into `count` near-equal parts.

    `samples` is the size of the whole batch over all processes. Empty parts are left out.
    """
    samples, total = samples or batch_length(batch), processes.world_size * count
    indices = range(processes.rank * count, (processes.rank + 1) * count + 1)
    cuts = [shard_start(samples, index, total) for index in indices]
    batch = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
    return {
        index: {name: tensor[start - cuts[0] : end - cuts[0]] for name, tensor in batch.items()}
        for index, (start, end) in zip(indices, pairwise(cuts), strict=False)
        if end > start
    }
