"""Batch norm with separate statistics for each split of a batch, as if on several GPUs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class SplitBatchNorm(nn.BatchNorm2d):
    """With shuffled keys, this stops a query from finding its key through shared statistics."""

    def __init__(self, channels: int, splits: int, tracks_statistics: bool = True) -> None:
        super().__init__(channels)
        self.splits, self.tracks_statistics = splits, tracks_statistics

    def forward(self, input: Tensor) -> Tensor:
        samples = len(input)
        # Use fewer splits if they would not divide the batch, or would hold only one sample each.
        divisors = [n for n in range(2, self.splits + 1) if samples % n == 0 and n < samples]
        splits = max(divisors, default=1)
        if not self.training or splits == 1:
            return super().forward(input)
        assert self.running_mean is not None
        assert self.running_var is not None
        running = [self.running_mean, self.running_var]
        by_split = _repeated(running, splits) if self.tracks_statistics else None
        normalise = self._one_by_one if input.is_cpu else self._side_by_side
        output = normalise(input.chunk(splits), by_split)
        if by_split is not None:
            torch._foreach_copy_(running, by_split.mean(dim=1).unbind())
        return output

    def _one_by_one(self, parts: Sequence[Tensor], running: Tensor | None) -> Tensor:
        """With one copy, for a CPU. `running` is (2, splits, C): the means and the variances."""
        statistics = [(None, None)] * len(parts) if running is None else running.unbind(1)
        pairs = zip(parts, statistics, strict=True)
        return torch.cat([self._norm(part, each, self.weight, self.bias) for part, each in pairs])

    def _side_by_side(self, parts: Sequence[Tensor], running: Tensor | None) -> Tensor:
        """With one kernel, for a GPU: the splits become channels.

        In channels-last memory that cannot be a view, and unlike reshape, cat keeps the format.
        """
        statistics = (None, None) if running is None else running.flatten(1)
        weight, bias = _repeated([self.weight, self.bias], len(parts)).flatten(1)
        output = self._norm(torch.cat(list(parts), dim=1), statistics, weight, bias)
        return torch.cat(output.chunk(len(parts), dim=1))

    def _norm(self, input: Tensor, statistics: Any, weight: Tensor, bias: Tensor) -> Tensor:
        assert self.momentum is not None
        mean, variance = statistics
        return F.batch_norm(input, mean, variance, weight, bias, True, self.momentum, self.eps)


def _repeated(vectors: list[Tensor], times: int) -> Tensor:
    """Stack K (C,) vectors into (K, times, C), in one kernel."""
    return torch.stack([vector.expand(times, -1) for vector in vectors])
