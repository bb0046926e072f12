"""Batch norm with separate statistics for each split of a batch, as if on several GPUs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class SplitBatchNorm(nn.BatchNorm2d):
    """With shuffled keys, this stops a query from finding its key through shared statistics."""

    def __init__(self, channels: int, splits: int) -> None:
        super().__init__(channels)
        self.splits = splits

    def forward(self, input: Tensor) -> Tensor:
        samples, channels = input.shape[:2]
        # Use fewer splits if they would not divide the batch, or would hold only one sample each.
        divisors = [n for n in range(2, self.splits + 1) if samples % n == 0 and n < samples]
        splits = max(divisors, default=1)
        if not self.training or splits == 1:
            return super().forward(input)
        assert self.running_mean is not None
        assert self.running_var is not None
        assert self.momentum is not None
        # Stack the splits as channels to use one kernel. Unlike reshape, cat stays channels-last.
        joined = torch.cat(input.chunk(splits), dim=1)
        mean, variance = self.running_mean.repeat(splits), self.running_var.repeat(splits)
        weight, bias = self.weight.repeat(splits), self.bias.repeat(splits)
        output = F.batch_norm(joined, mean, variance, weight, bias, True, self.momentum, self.eps)
        self.running_mean.copy_(mean.view(splits, channels).mean(dim=0))
        self.running_var.copy_(variance.view(splits, channels).mean(dim=0))
        return torch.cat(output.chunk(splits, dim=1))
