"""A backbone with a projection head, used as both MoCo's query and its key encoder."""

from torch import Tensor, nn

from halfstep.data.colour import to_network_input
from halfstep.models.backbones.base import Backbone
from halfstep.models.backbones.norms import InputNormalisation


class Encoder(nn.Module):
    def __init__(
        self, backbone: Backbone, standardise: InputNormalisation, outputs: int, has_mlp: bool
    ) -> None:
        super().__init__()
        self.standardise, self.backbone = standardise, backbone
        channels = self.backbone.channels[-1]
        hidden = [nn.Linear(channels, channels), nn.ReLU()] if has_mlp else []
        self.head = nn.Sequential(*hidden, nn.Linear(channels, outputs))

    def features(self, images: Tensor) -> Tensor:
        """Map (N, H, W, 3) uint8 images to the backbone's (N, channels) fp32 features."""
        return self.backbone.pooled(self.standardise(to_network_input(images)))

    def forward(self, images: Tensor) -> Tensor:
        projections: Tensor = self.head(self.features(images))
        return projections.float()
