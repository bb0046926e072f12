"""The one place where a backbone's name becomes a network."""

from halfstep.models.backbones.base import Backbone
from halfstep.models.backbones.mobilenet import MobileNetV1
from halfstep.models.backbones.norms import NormLayer
from halfstep.models.backbones.resnet import ResNet, Stem
from halfstep.models.backbones.wide_resnet import WIDE_RESNETS, WideResNet


def build_backbone(
    name: str, width: int, stem: Stem, norm: NormLayer, *, full_resolution: bool = False
) -> Backbone:
    """With `full_resolution`, a ResNet's stem does not downsample, which suits tiny images."""
    if name == "mobilenet_v1":
        return MobileNetV1(norm)
    if name in WIDE_RESNETS:
        return WideResNet(name, norm, width)
    return ResNet(name, norm, width, stem, full_resolution=full_resolution)
