"""An image classifier: a backbone, global average pooling and a linear layer."""

from collections.abc import Hashable, Sequence

from torch import Tensor, nn

from halfstep.models.backbones.base import global_average_pool
from halfstep.models.backbones.factory import build_backbone
from halfstep.models.backbones.norms import InputNormalisation
from halfstep.models.backbones.resnet import Stem
from halfstep.models.classifier.base import ImageClassifier


class Classifier(ImageClassifier):
    def __init__(
        self, classes: Sequence[str], backbone: str, width: int, stem: Stem, label_smoothing: float
    ) -> None:
        super().__init__(classes, label_smoothing)
        is_small = stem == "small"
        network = build_backbone(backbone, width, stem, nn.BatchNorm2d, full_resolution=is_small)
        self.standardise, self.backbone = InputNormalisation(network), network
        self.head = nn.Linear(self.backbone.channels[-1], len(classes))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(global_average_pool(self.backbone(self.standardise(images))))
        return logits

    def parts(self) -> dict[str, list[str]]:
        return self.backbone.parts("backbone") | {"head": ["head"]}

    def class_rows(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        return {"head.weight": [*classes], "head.bias": [*classes]}
