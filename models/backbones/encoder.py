"""A backbone and a head that turn a whole image into a vector."""

from collections.abc import Callable

from torch import Tensor, nn

from halfstep.data.colour import to_network_input
from halfstep.models.backbones.norms import ImageNetInput, NormLayer
from halfstep.models.backbones.parts import backbone_parts
from halfstep.models.backbones.resnet import ResNet, Stem
from halfstep.models.backbones.wide_resnet import WIDE_RESNETS, WideResNet


class Encoder(nn.Module):
    def __init__(
        self,
        backbone: str,
        width: int,
        stem: Stem,
        norm: NormLayer,
        head: Callable[[int], nn.Module],
    ) -> None:
        super().__init__()
        self.standardise = ImageNetInput()
        self.backbone: ResNet | WideResNet
        if backbone in WIDE_RESNETS:
            self.backbone = WideResNet(backbone, norm, width)
        else:
            self.backbone = ResNet(backbone, norm, width, stem, full_resolution=stem == "small")
        self.head = head(self.backbone.channels[-1])

    def features(self, images: Tensor) -> Tensor:
        """(N, H, W, 3) uint8 → (N, channels): the backbone's last map, averaged in fp32."""
        last: Tensor = self.backbone(self.standardise(to_network_input(images)))[-1]
        return last.float().mean(dim=(2, 3))

    def forward(self, images: Tensor) -> Tensor:
        output: Tensor = self.head(self.features(images))
        return output.float()

    def named_parts(self, path: str = "") -> dict[str, list[str]]:
        return backbone_parts(self.backbone.stages, f"{path}backbone") | {"head": [f"{path}head"]}
