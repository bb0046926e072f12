"""Normalisation layers: for a backbone's input, and frozen batch norm."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from halfstep.models.backbones.base import Backbone

NormLayer = Callable[[int], nn.Module]
NormName = Literal["live", "frozen"]


class InputNormalisation(nn.Module):
    """Normalises RGB in 0..1 with the mean and standard deviation that a backbone expects."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        for name, values in (("mean", backbone.input_mean), ("std", backbone.input_std)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class FrozenBatchNorm(nn.Module):
    """Batch norm with fixed statistics and weights. Unlike torchvision's, it keeps the dtype."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.ones(channels))
        self.register_buffer("bias", torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, features: Tensor) -> Tensor:
        return F.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias)


NORM_LAYERS: dict[NormName, NormLayer] = {"live": nn.BatchNorm2d, "frozen": FrozenBatchNorm}
