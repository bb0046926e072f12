"""Normalisation layers: for a backbone's input, and frozen batch norm."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from halfstep.models.backbones.base import Backbone

NormLayer = Callable[[int], nn.Module]
NormName = Literal["live", "frozen"]
PerColour = Sequence[float] | None  # for red, green and blue; None for the backbone's own


class InputNormalisation(nn.Module):
    """Normalises RGB in 0..1 with the mean and standard deviation that a backbone expects."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, mean: PerColour = None, std: PerColour = None) -> None:
        super().__init__()
        chosen = {"mean": mean or backbone.input_mean, "std": std or backbone.input_std}
        for name, values in chosen.items():
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class FrozenBatchNorm(nn.Module):
    """Batch norm with fixed statistics and weights. Unlike torchvision's, it keeps the dtype."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    eps = 1e-5

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.ones(channels))
        self.register_buffer("bias", torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, features: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        return F.batch_norm(features, mean, variance, self.weight, self.bias, eps=self.eps)


NORM_LAYERS: dict[NormName, NormLayer] = {"live": nn.BatchNorm2d, "frozen": FrozenBatchNorm}
