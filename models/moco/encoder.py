"""A backbone with a projection head, used as both MoCo's query and its key encoder."""

from functools import partial

from torch import Tensor, nn

from halfstep.data.colour import to_network_input
from halfstep.models.backbones.base import global_average_pool
from halfstep.models.backbones.factory import build_backbone
from halfstep.models.backbones.norms import InputNormalisation
from halfstep.models.backbones.resnet import Stem
from halfstep.models.moco.split_norm import SplitBatchNorm


class Encoder(nn.Module):
    def __init__(
        self, backbone: str, width: int, stem: Stem, norm_splits: int, outputs: int, has_mlp: bool
    ) -> None:
        super().__init__()
        norm = partial(SplitBatchNorm, splits=norm_splits)
        network = build_backbone(backbone, width, stem, norm, full_resolution=stem == "small")
        self.standardise, self.backbone = InputNormalisation(network), network
        channels = self.backbone.channels[-1]
        hidden = [nn.Linear(channels, channels), nn.ReLU()] if has_mlp else []
        self.head = nn.Sequential(*hidden, nn.Linear(channels, outputs))

    def features(self, images: Tensor) -> Tensor:
        """Map (N, H, W, 3) uint8 images to the backbone's (N, channels) fp32 features."""
        return global_average_pool(self.backbone(self.standardise(to_network_input(images))))

    def forward(self, images: Tensor) -> Tensor:
        projections: Tensor = self.head(self.features(images))
        return projections.float()
