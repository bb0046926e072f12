"""ResNets with torchvision's blocks and weight names, and a configurable width and stem."""

from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from halfstep.models.backbones.base import Backbone
from halfstep.models.backbones.norms import FrozenBatchNorm, NormLayer

Stem = Literal["standard", "small"]  # The first convolution is 7×7 or 3×3.
_BLOCKS = (BasicBlock, Bottleneck)


class _Design(NamedTuple):
    block: Any
    depths: tuple[int, ...]
    inner_width: int = 64  # a bottleneck's inner channels, per 64 channels of its stage


RESNETS = {
    "resnet18": _Design(BasicBlock, (2, 2, 2, 2)),
    "resnet34": _Design(BasicBlock, (3, 4, 6, 3)),
    "resnet50": _Design(Bottleneck, (3, 4, 6, 3)),
    "resnet101": _Design(Bottleneck, (3, 4, 23, 3)),
    "resnet152": _Design(Bottleneck, (3, 8, 36, 3)),
    "wide_resnet50_2": _Design(Bottleneck, (3, 4, 6, 3), 128),
    "wide_resnet101_2": _Design(Bottleneck, (3, 4, 23, 3), 128),
}


class ResNet(Backbone):
    def __init__(
        self, name: str, norm: NormLayer, width: int, stem: Stem, *, full_resolution: bool = False
    ) -> None:
        super().__init__()
        block, depths, inner_width = RESNETS[name]
        make_block = partial(block, base_width=inner_width, norm_layer=norm)
        size = 3 if stem == "small" else 7
        stride = 1 if full_resolution else 2
        self.conv1 = nn.Conv2d(3, width, size, stride, size // 2, bias=False)
        self.bn1 = norm(width)
        self.maxpool = nn.Identity() if full_resolution else nn.MaxPool2d(3, 2, 1)
        self.channels = []
        self.strides = [1, 2, 4, 8] if full_resolution else [4, 8, 16, 32]
        self.stages = {"stem": ["conv1", "bn1"]}
        channels = width
        for stage, depth in enumerate(depths):
            planes, blocks = width << stage, []
            for stride in [2 if stage else 1] + [1] * (depth - 1):
                outputs, projection = planes * block.expansion, None
                if stride > 1 or channels != outputs:
                    shortcut = nn.Conv2d(channels, outputs, 1, stride, bias=False)
                    projection = nn.Sequential(shortcut, norm(outputs))
                blocks.append(make_block(channels, planes, stride, projection))
                channels = outputs
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            self.stages[f"layer{stage + 1}"] = [f"layer{stage + 1}"]
            self.channels.append(channels)
        self._initialise()

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [self.maxpool(self.bn1(self.conv1(images)).relu_())]
        for stage in range(len(self.channels)):
            features.append(getattr(self, f"layer{stage + 1}")(features[-1]))
        return features[1:]

    def _initialise(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        for block in self.modules():
            # Deep ResNets learn faster if each block starts as the identity. Shallow ones do not.
            if isinstance(block, Bottleneck) and isinstance(block.bn3, nn.BatchNorm2d):
                nn.init.zeros_(block.bn3.weight)
            # With frozen batch norm, this is what keeps untrained activations in fp16's range.
            elif isinstance(block, _BLOCKS) and isinstance(block.bn1, FrozenBatchNorm):
                nn.init.zeros_(getattr(block, "conv3", block.conv2).weight)
