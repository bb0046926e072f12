"""Backbones for whole images."""

from torch import Tensor

from halfstep.models.backbones.norms import NormLayer
from halfstep.models.backbones.resnet import ResNet, Stem
from halfstep.models.backbones.wide_resnet import WIDE_RESNETS, WideResNet


def build_backbone(name: str, width: int, stem: Stem, norm: NormLayer) -> ResNet | WideResNet:
    if name in WIDE_RESNETS:
        return WideResNet(name, norm, width)
    return ResNet(name, norm, width, stem, full_resolution=stem == "small")


def pooled(stages: list[Tensor]) -> Tensor:
    """(N, channels): the last map, averaged in fp32."""
    return stages[-1].float().mean(dim=(2, 3))
