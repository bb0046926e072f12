"""Zagoruyko and Komodakis's wide, pre-activation ResNets for small images."""

from torch import Tensor, nn

from halfstep.models.backbones.base import Backbone
from halfstep.models.backbones.norms import NormLayer

WIDE_RESNETS = {"wrn16_8": (16, 8), "wrn28_2": (28, 2), "wrn28_10": (28, 10)}  # depth, widening


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: NormLayer) -> None:
        super().__init__()
        self.bn1, self.conv1 = norm(inputs), nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn2, self.conv2 = norm(outputs), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        is_reshaped = stride > 1 or inputs != outputs
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if is_reshaped else None

    def forward(self, features: Tensor) -> Tensor:
        activated = self.bn1(features).relu_()
        residual: Tensor = self.conv2(self.bn2(self.conv1(activated)).relu_())
        skipped: Tensor = self.shortcut(activated) if self.shortcut else features
        return residual + skipped


class WideResNet(Backbone):
    """Returns a single feature map. A `width` of 64 gives the published network."""

    def __init__(self, name: str, norm: NormLayer, width: int) -> None:
        super().__init__()
        depth, widening = WIDE_RESNETS[name]
        channels = base = max(1, width // 4)
        self.conv1 = nn.Conv2d(3, channels, 3, 1, 1, bias=False)
        self.groups = nn.Sequential()
        for group in range(3):
            blocks = nn.Sequential()
            for _ in range((depth - 4) // 6):
                stride = 2 if group and not blocks else 1
                blocks.append(_Block(channels, channels := base * widening << group, stride, norm))
            self.groups.append(blocks)
        self.norm = norm(channels)
        self.channels, self.strides = [channels], [4]
        self.stages = {"stem": ["conv1"], "layer1": ["groups.0"], "layer2": ["groups.1"]}
        self.stages["layer3"] = ["groups.2", "norm"]
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.norm(self.groups(self.conv1(images))).relu_()]
