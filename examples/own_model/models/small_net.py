"""A classifier that halfstep does not ship. From the folder above: model=small_net"""

from torch import Tensor, nn

import halfstep


def stage(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class SmallNet(halfstep.ImageClassifier):
    def __init__(self, classes: list[str], channels: int) -> None:
        super().__init__(classes)
        # Each child with weights is a part, which `freeze` can name.
        self.backbone = nn.Sequential(
            stage(3, channels), stage(channels, 2 * channels), stage(2 * channels, 4 * channels)
        )
        self.head = nn.Linear(4 * channels, len(classes))

    def forward(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) RGB in 0..1 → (N, classes) logits."""
        return self.head(self.backbone(images).mean(dim=(2, 3)))
