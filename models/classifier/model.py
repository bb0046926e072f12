"""An image classifier: a backbone, global average pooling and a linear layer."""

from collections.abc import Hashable, Sequence

from torch import Tensor, nn

from halfstep.models.backbones.factory import build_backbone
from halfstep.models.backbones.norms import InputNormalisation, PerColour
from halfstep.models.backbones.resnet import Stem
from halfstep.models.classifier.base import ImageClassifier


class Classifier(ImageClassifier):
    _uses_weights_once = True

    def __init__(
        self,
        classes: Sequence[str],
        backbone: str,
        width: int,
        stem: Stem,
        label_smoothing: float,
        input_mean: PerColour = None,
        input_std: PerColour = None,
        image_size: int | None = None,
    ) -> None:
        super().__init__(classes, label_smoothing)
        is_small = stem == "small"
        network = build_backbone(
            backbone, width, stem, nn.BatchNorm2d, full_resolution=is_small, image_size=image_size
        )
        self.standardise = InputNormalisation(network, input_mean, input_std)
        self.backbone = network
        self.head = nn.Linear(self.backbone.channels[-1], len(classes))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone.pooled(self.standardise(images)))
        return logits

    def parts(self) -> dict[str, list[str]]:
        return self.backbone.parts("backbone") | {"head": ["head"]}

    def class_rows(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        return {"head.weight": [*classes], "head.bias": [*classes]}
