"""A linear layer on a backbone."""

from collections.abc import Hashable, Sequence

from torch import Tensor, nn

from halfstep.models.backbones.factory import build_backbone, pooled
from halfstep.models.backbones.norms import ImageNetInput
from halfstep.models.backbones.parts import backbone_parts
from halfstep.models.backbones.resnet import Stem
from halfstep.models.classifier.base import ImageClassifier


class Classifier(ImageClassifier):
    def __init__(
        self, classes: Sequence[str], backbone: str, width: int, stem: Stem, label_smoothing: float
    ) -> None:
        super().__init__(classes, label_smoothing)
        self.standardise = ImageNetInput()
        self.backbone = build_backbone(backbone, width, stem, nn.BatchNorm2d)
        self.head = nn.Linear(self.backbone.channels[-1], len(classes))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(pooled(self.backbone(self.standardise(images))))
        return logits

    def parts(self) -> dict[str, list[str]]:
        return backbone_parts(self.backbone.stages, "backbone") | {"head": ["head"]}

    def class_rows(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        return {"head.weight": [*classes], "head.bias": [*classes]}
