"""Which samples a step sees, and their random draws: functions of position, with no state."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_ORDER_STREAM, _SAMPLE_STREAM = 1, 2


@dataclass(frozen=True)
class Order:
    """Every sample once an epoch, so an epoch's last batch may be short."""

    samples: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    def at(self, step: int) -> list[tuple[int, np.random.Generator]]:
        """Each sample of the batch that follows `step` others: its index, and its own generator."""
        epoch, place = divmod(step, self.steps_per_epoch)
        start = place * self.batch_size
        indices = _shuffled(self.samples, self.seed, epoch)[start : start + self.batch_size]
        return [
            (index, np.random.default_rng([_SAMPLE_STREAM, epoch, index, self.seed]))
            for index in indices.tolist()
        ]


@lru_cache(maxsize=2)
def _shuffled(samples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([_ORDER_STREAM, epoch, seed]).permutation(samples)
