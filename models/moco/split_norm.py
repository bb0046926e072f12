"""Batch norm with separate statistics for each split of a batch, as if on several GPUs."""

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
        assert self.momentum is not None
        # The splits go side by side as channels, to use one kernel. In channels-last memory that
        # cannot be a view, and unlike reshape, cat keeps the format.
        joined = torch.cat(input.chunk(splits), dim=1)
        weight, bias = _repeated([self.weight, self.bias], splits).flatten(1)
        mean = variance = None
        if self.tracks_statistics:
            running = [self.running_mean, self.running_var]
            by_split = _repeated(running, splits)
            mean, variance = by_split.flatten(1)
        output = F.batch_norm(joined, mean, variance, weight, bias, True, self.momentum, self.eps)
        if self.tracks_statistics:
            torch._foreach_copy_(running, by_split.mean(dim=1).unbind())
        return torch.cat(output.chunk(splits, dim=1))


def _repeated(vectors: list[Tensor], times: int) -> Tensor:
    """Stack K (C,) vectors into (K, times, C), in one kernel."""
    return torch.stack([vector.expand(times, -1) for vector in vectors])
